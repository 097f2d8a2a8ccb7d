"""Look up the auditor of a task."""

from otk.tasks import Task
from otk.unlearn.audit.base import Auditor
from otk.unlearn.audit.classification import ClassificationAuditor
from otk.unlearn.audit.image_generation import ImageGenerationAuditor
from otk.unlearn.audit.language import LanguageAuditor
from otk.unlearn.audit.targets import BinaryLabelsAuditor, CustomLossAuditor

AUDITORS: list[type[Auditor]] = [
    ClassificationAuditor,
    LanguageAuditor,
    ImageGenerationAuditor,
    BinaryLabelsAuditor,
    CustomLossAuditor,
]


def get_auditor(task: Task) -> type[Auditor]:
    """Return the auditor class for `task`."""
    return {auditor.task_type: auditor for auditor in AUDITORS}[type(task)]
