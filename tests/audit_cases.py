"""The models and the report that the audit's tests have in common."""

import copy
import functools

from blobs import X, Y, create_dataset, create_proxied_model, generate_blobs, get_network, train_network

import otk

DATA = {"train_data": create_dataset(X, Y), "test_data": create_dataset(*generate_blobs(seed=1)[:2])}


@functools.cache
def get_retrained_model(seed, initialization_seed=0):
    return train_network(X[Y != 2], Y[Y != 2], seed, initialization_seed)


@functools.cache
def get_features(model):
    return otk.extract(model, **DATA)


def create_erased_model():
    model = create_proxied_model()
    otk.forget(model, classes=[2])
    return model


@functools.cache
def get_report():
    damaged = copy.deepcopy(get_retrained_model(3))
    damaged[-1].bias.data[0] += 100
    models = {"third": get_retrained_model(4), "damaged": damaged, "proxy": create_erased_model()}
    models["unrelated"] = get_retrained_model(4, initialization_seed=7)
    reference, ceiling = get_retrained_model(1), get_retrained_model(2)
    return otk.audit(get_network(), models, reference, ceiling=ceiling, classes=["cat"], **DATA)
