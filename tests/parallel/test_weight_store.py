import time
from contextlib import closing

import torch
from torch import nn

from asyncrl.parallel import weight_store
from asyncrl.parallel.pickling import PickledCallable
from asyncrl.parallel.supervisor import Abort, Supervisor
from asyncrl.parallel.weight_store import WeightReader, WeightStore, get_weights


def create_model():
    model = nn.Sequential(nn.Linear(300, 301), nn.Linear(301, 7))
    model.register_buffer("statistics", torch.zeros(3, dtype=torch.float64))
    return model


def publish_constant(store, model, version):
    store.publish([tensor.fill_(version) for tensor in get_weights(model)], version)


def get_unique_values(model):
    return torch.cat([tensor.flatten() for tensor in get_weights(model)]).unique().tolist()


def test_reader_discards_copy_that_overlaps_a_write(monkeypatch):
    reader_model, writer_model = create_model(), create_model()
    store = WeightStore(get_weights(writer_model))
    reader = WeightReader(store, reader_model)
    publish_constant(store, writer_model, 1)
    reader.refresh()
    publish_constant(store, writer_model, 2)

    def copy_during_write(targets, sources):
        monkeypatch.undo()
        targets[0][:1000] = sources[0][:1000]
        publish_constant(store, writer_model, 3)
        targets[0][1000:] = sources[0][1000:]

    monkeypatch.setattr(weight_store, "copy_tensors", copy_during_write)
    reader.refresh()
    assert (reader.version, get_unique_values(reader_model)) == (1, [1])
    reader.refresh()
    assert (reader.version, get_unique_values(reader_model)) == (3, [3])


def test_reader_has_consistent_versions_while_another_process_publishes(device):
    def publish_repeatedly(store):
        weights = get_weights(nn.Linear(300, 301).to(device))
        for version in range(10**7):
            store.publish([tensor.fill_(version) for tensor in weights], version)
            time.sleep(0.0001)

    model = nn.Linear(300, 301).to(device)
    store = WeightStore(get_weights(model))
    reader, versions = WeightReader(store, model), set()
    with closing(Supervisor(print)) as supervisor:
        target = PickledCallable(publish_repeatedly)
        supervisor.start_worker("the writer", target, store, on_failure=Abort("{name} {cause}"))
        while len(versions) < 200:
            supervisor.poll_workers()
            reader.refresh()
            if reader.version >= 0:
                assert get_unique_values(model) == [reader.version]
                versions.add(reader.version)
