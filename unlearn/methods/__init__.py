"""Published methods that edit a model's weights, behind one interface."""

from otk.unlearn.methods.amnesiac import Amnesiac
from otk.unlearn.methods.bad_teacher import BadTeacher
from otk.unlearn.methods.base import Method, Unlearned
from otk.unlearn.methods.boundary_shrink import BoundaryShrink
from otk.unlearn.methods.ct import CT
from otk.unlearn.methods.finetune import Finetune
from otk.unlearn.methods.fisher import Fisher
from otk.unlearn.methods.job import Job
from otk.unlearn.methods.language import NPO, GradientAscent, GradientDifference, SimNPO
from otk.unlearn.methods.lipschitz import Lipschitz
from otk.unlearn.methods.masking import OutputMasking
from otk.unlearn.methods.msg import MSG
from otk.unlearn.methods.neggrad import NegGrad, NegGradPlus
from otk.unlearn.methods.pour import POURD, POURP
from otk.unlearn.methods.retrain import Retrain
from otk.unlearn.methods.rmu import RMU
from otk.unlearn.methods.salun import SalUn
from otk.unlearn.methods.scrub import SCRUB
from otk.unlearn.methods.ssd import LFSSD, SSD
from otk.unlearn.methods.tuning import tune
from otk.unlearn.methods.unsir import UNSIR

__all__ = [
    "CT",
    "LFSSD",
    "MSG",
    "NPO",
    "POURD",
    "POURP",
    "RMU",
    "SCRUB",
    "SSD",
    "UNSIR",
    "Amnesiac",
    "BadTeacher",
    "BoundaryShrink",
    "Finetune",
    "Fisher",
    "GradientAscent",
    "GradientDifference",
    "Job",
    "Lipschitz",
    "Method",
    "NegGrad",
    "NegGradPlus",
    "OutputMasking",
    "Retrain",
    "SalUn",
    "SimNPO",
    "Unlearned",
    "tune",
]
