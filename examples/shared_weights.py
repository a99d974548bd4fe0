"""One rank of each GPU loads a model, and the GPU's other ranks run it on that rank's weights.

    mpiexec -n 4 python examples/shared_weights.py

It needs PyTorch. Without a GPU the weights lie in the node's shared host memory.
"""

import numpy as np
import torch

import mpigpushare as mgs

LAYERS, WIDTH = 16, 1024


def make_model():
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def load_weights(group):
    """Stand in for reading a checkpoint."""
    torch.manual_seed(0)
    weights = make_model().state_dict()
    if group.device:
        return {name: tensor.cuda() for name, tensor in weights.items()}
    return {name: torch.from_dlpack(group.empty(x.shape, x.dtype)).copy_(x) for name, x in weights.items()}


with mgs.Group(device="auto" if torch.cuda.is_available() else None) as group:
    if group.device:
        group.device.use()
    loaded = load_weights(group) if group.gpu.rank == 0 else None
    table = group.gpu.share(loaded)
    group.gpu.fence()  # the weights are written before any rank reads them
    weights = {name: torch.from_dlpack(shared) for name, shared in table[0].items()}
    with torch.device("meta"):  # a model without weights of its own
        model = make_model()
    model.load_state_dict(weights, assign=True)

    one_copy = sum(tensor.nbytes for tensor in weights.values())
    own = torch.cuda.memory_allocated() if group.device else one_copy * (loaded is not None)
    held = int(group.allreduce(np.array(own)))
    with torch.no_grad():
        answers = group.allgather(model(torch.ones(WIDTH, device="cuda" if group.device else "cpu")))
    assert answers[0].any() and all(torch.allclose(answer, answers[0], atol=0, rtol=1e-3) for answer in answers)
    if group.rank == 0:
        print(f"{group.size} ranks hold {held >> 20} MiB of weights instead of {group.size * one_copy >> 20} MiB")
        print("every rank's answer is right")
