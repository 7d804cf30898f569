"""The tests on other versions than CI's, and the install on other systems: `make test-versions`."""

import re
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

PYPROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PYPROJECT)
PLATFORMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "macos", "windows"]


def floors():
    """The oldest version that pyproject.toml admits of each package for which it names one."""
    project = PYPROJECT["project"]
    lists = project["dependencies"], *project["optional-dependencies"].values()
    found = (re.match(r"([\w.-]+)>=([\d.]+)", line) for lines in lists for line in lines)
    return dict(match.groups() for match in found if match)


def run_tests(session, versions, without=()):
    """A package with a floor gets its entry in `versions`, or the newest. The rest are CI's."""
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", Path("constraints.txt").read_text(), re.M))
    pins = {name: pin for name, pin in pins.items() if name not in floors()} | versions
    constraints = Path(session.create_tmp(), "constraints.txt")
    constraints.write_text("".join(f"{name}=={pin}\n" for name, pin in pins.items()))
    dev = PYPROJECT["project"]["optional-dependencies"]["dev"]
    extras, *others = (it for it in dev if it not in without)
    own = extras.replace("downslope", ".")
    session.install("--upgrade", "-c", str(constraints), "-e", own, *others)
    session.run("uv", "pip", "freeze")
    # uv installs no bytecode, so without caching every subprocess would compile torch again.
    command = "pytest", "-q", "-n", "auto", "--dist", "loadgroup", *session.posargs
    session.run(*command, env={"PYTHONDONTWRITEBYTECODE": ""})


@nox.session(python=PYTHONS[0])
def oldest(session):
    """Every floor at once, but Jinja's, as the site's theme needs a newer one."""
    versions = {name: floor for name, floor in floors().items() if name != "jinja2"}
    run_tests(session, versions, without={"heavyball", "trl"})  # They need a newer NumPy.


@nox.session(python="3.13")
def middle(session):
    """The torch that ships Triton 3.8, which neither CI nor the other sessions have."""
    run_tests(session, {"torch": "2.14.1"})


@nox.session(python=PYTHONS[-1])
def newest(session):
    """The newest release of everything that users install."""
    run_tests(session, {})


@nox.session
def resolve(session):
    """What `make demo` and `make test` install has wheels on every system, with PyPI's torch."""
    for platform in PLATFORMS:
        session.run(
            *("uv", "pip", "compile", "-q", "pyproject.toml", "-c", "constraints.txt"),
            *("--extra=demo", "--extra=dev", "--only-binary=:all:"),
            *(f"--python-platform={platform}", f"--python-version={PYTHONS[0]}"),
            env={"MACOSX_DEPLOYMENT_TARGET": "14.0"},
            silent=True,
        )
