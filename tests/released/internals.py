"""All that these tests need and no documented interface gives. Of this folder, only this file follows the code."""


def private_ray():
    """A context in which Ray is ready, on this machine alone."""
    from orchestrator.cluster.connection import embedded

    return embedded(num_cpus=3, num_gpus=0)


def train_here(job, stop_after=None):
    """`orchestrator.train` in this process, without Ray. Returns the `Run`."""
    from unittest import mock

    from orchestrator.models.families.flux2_klein import Flux2Klein
    from testing import in_process

    # The release drew klein's timesteps with the sampling shift, which its runs keep and new ones do not get.
    with mock.patch.object(Flux2Klein, "training_shift", None):
        return in_process.train_here(job, in_process.Listener(stop_after))


def tiny_model(name, folder):
    """Save a model of this family, with any weights."""
    from testing import families

    return families.tiny(name, folder)


def listed_file(path, size, version):
    """A file as a listing has it. Its `ascii()` is hashed into the identity of a model in object storage."""
    from orchestrator.storage import Entry

    return Entry(path, size, version)


def tuning_class():
    """Of what `orchestrator.tune` returns."""
    from orchestrator.api.tuning import Tuning

    return Tuning
