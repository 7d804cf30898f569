"""How far Muon's Newton-Schulz steps land from exact ones, beside torch's, on awkward matrices."""

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row

ROWS, COLUMNS = 256, 1024
_PLACE = torch.arange(1.0, ROWS + 1).double()
SPECTRA = {
    "flat": torch.ones_like(_PLACE),
    "1 / i": 1 / _PLACE,
    "1 / i²": _PLACE**-2,
    "condition 1e3": torch.logspace(0, -3, ROWS).double(),
    "condition 1e8": torch.logspace(0, -8, ROWS).double(),
    "rank 8": (_PLACE <= 8).double(),
    "one spike of 300": 1 + 299 * (_PLACE == 1).double(),
}


def direction(kind, gradient, **options):
    """One step of plain orthogonalised descent."""
    param = torch.zeros_like(gradient, requires_grad=True)
    param.grad = gradient.clone()
    kind([param], lr=1, weight_decay=0, momentum=0, nesterov=False, **options).step()
    return -param.detach().double()


def errors(spectrum):
    """Distance and largest singular value: ours in float32 and in bfloat16, and torch's."""
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(size, ROWS, dtype=torch.float64, generator=generator)).Q
        for size in (ROWS, COLUMNS)
    )
    values = spectrum / spectrum.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    exact, gradient = left * values @ right.T, (left * spectrum @ right.T).float()
    found = [direction(ds.Muon, gradient, precision=it) for it in ("full", "bfloat16")]
    found.append(direction(torch.optim.Muon, gradient))
    return [
        (float((x - exact).norm() / exact.norm()), float(torch.linalg.norm(x, 2))) for x in found
    ]


def main():
    print_header("singular values", "ours, float32", "ours, bfloat16", "torch, bfloat16")
    for name, spectrum in SPECTRA.items():
        print_row(name, *(f"{error:.2g} ({largest:.2f})" for error, largest in errors(spectrum)))


if __name__ == "__main__":
    main()
