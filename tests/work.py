"""Counts the kernels that really run."""

from torch.utils._python_dispatch import TorchDispatchMode


class Work(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.products = 0
        self.attentions = 0  # forward ones

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_", "bmm"):
            self.products += 1
        if name in ("_scaled_dot_product_flash_attention_for_cpu", "attend"):
            self.attentions += 1
        return operator(*args, **kwargs or {})
