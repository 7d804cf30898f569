"""How far Muon's Newton-Schulz steps land from exact ones, beside torch's, on awkward matrices."""

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row
from downslope.algorithms.newton_schulz import polar_express

CLASSIC = 3.4445, -4.7750, 2.0315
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


def direction(kind, gradients, **options):
    """One step of plain orthogonalised descent."""
    params = [torch.zeros_like(it, requires_grad=True) for it in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient.clone()
    kind(params, lr=1, weight_decay=0, momentum=0, nesterov=False, **options).step()
    return -torch.stack(params).detach().double()


def plain(gradients, triples):
    """Each step on the matrix itself."""
    x = (gradients / torch.linalg.matrix_norm(gradients, keepdim=True)).bfloat16()
    for a, b, c in triples:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.double()


def errors(spectrum, coefficients=CLASSIC, columns=COLUMNS, count=1):
    """Distance and largest singular value: ours in float32 and in bfloat16, and plain steps'.

    Each is the worst of `count` matrices. The plain steps are in bfloat16, and torch's where it
    has the coefficients.
    """
    generator, rows = torch.Generator().manual_seed(0), len(spectrum)
    left, right = (
        torch.linalg.qr(torch.randn(count, size, rows, dtype=torch.float64, generator=generator)).Q
        for size in (rows, columns)
    )
    triples = 5 * [CLASSIC] if coefficients == CLASSIC else polar_express(5)
    values = spectrum / spectrum.norm()
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    exact, gradients = left * values @ right.mT, (left * spectrum @ right.mT).float()
    found = [
        direction(ds.Muon, gradients, precision=it, ns_coefficients=coefficients)
        for it in ("full", "bfloat16")
    ]
    is_torchs = coefficients == CLASSIC
    found.append(direction(torch.optim.Muon, gradients) if is_torchs else plain(gradients, triples))
    norm = torch.linalg.matrix_norm
    return [(float((norm(x - exact) / norm(exact)).max()), float(norm(x, 2).max())) for x in found]


def main():
    for coefficients, peer in ((CLASSIC, "torch"), ("polar_express", "plain steps")):
        print(f"\nns_coefficients: {coefficients}\n")
        print_header("singular values", "ours, float32", "ours, bfloat16", f"{peer}, bfloat16")
        for name, spectrum in SPECTRA.items():
            found = errors(spectrum, coefficients)
            print_row(name, *(f"{error:.2g} ({largest:.2f})" for error, largest in found))


if __name__ == "__main__":
    main()
