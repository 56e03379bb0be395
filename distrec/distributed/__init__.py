"""The few ways in which workers talk to each other."""

from distrec.distributed.communicator import Communicator, SingleProcess
from distrec.distributed.one_machine import OneMachine
from distrec.distributed.torch_distributed import TorchDistributed

__all__ = ["Communicator", "OneMachine", "SingleProcess", "TorchDistributed"]
