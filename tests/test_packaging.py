"""A user's project gets lockstep in each documented way, or one message that says what is missing."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CONSUMER = ROOT / "tests/packaging"
ROUTES = ["find_package", "FetchContent", "add_subdirectory"]


def call(*command, check=True):
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 or not check, done.stdout
    return done


@pytest.fixture(scope="module")
def cmake(toolchain):
    return lambda *args, **options: call(toolchain["cmake"], *args, **options)


@pytest.fixture(scope="module")
def routes(cmake, build, tmp_path_factory):
    """For each route, the CMake option that sends the consumer along it."""
    folder = tmp_path_factory.mktemp("routes")
    cmake("--install", build, "--prefix", folder / "installed")
    moved = (folder / "installed").rename(folder / "moved elsewhere")

    # A repository of the working tree, so that uncommitted changes are tested too.
    repository = folder / "repository"
    shutil.copytree(ROOT / "include", repository / "include")
    shutil.copytree(ROOT / ".cmake", repository / ".cmake")
    shutil.copy(ROOT / "CMakeLists.txt", repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call(*git, "init", "--initial-branch=main")
    call(*git, "add", ".")
    call(*git, "commit", "--no-gpg-sign", "--message=Everything")

    return {
        "find_package": f"-Dlockstep_ROOT={moved}",
        "FetchContent": f"-DGIT_URL={repository.as_uri()}",
        "add_subdirectory": f"-DCHECKOUT={ROOT}",
    }


@pytest.fixture
def configure(cmake, toolchain, routes, tmp_path, monkeypatch):
    """Configures the consumer in tmp_path, by default with the dependencies of the main build."""
    for name in ("CXXFLAGS", "CMAKE_PREFIX_PATH", "CONDA_PREFIX", "Torch_DIR", "Torch_ROOT"):
        monkeypatch.delenv(name, raising=False)

    def configure_consumer(route, *options, prefixes=(toolchain["torch"], toolchain["ranges"].parent), check=True):
        return cmake(
            *("-S", CONSUMER, "-B", tmp_path, routes[route], "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"),
            f"-DCMAKE_CXX_COMPILER={toolchain['compiler']}",
            f"-DCMAKE_PREFIX_PATH={';'.join(map(str, prefixes))}",
            *options,
            check=check,
        )

    return configure_consumer


def assert_trains(run, program, backend):
    lines = run(program, ranks=2, backend=backend).stdout.splitlines()
    assert {"rank 0: w = 2.000", "rank 1: w = 2.000"} <= set(lines)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("route", "target"), [("find_package", "compiled"), ("FetchContent", "lockstep"), ("add_subdirectory", "lockstep")]
)
def test_consumer_trains_on_two_ranks(route, target, configure, cmake, run, tmp_path):
    # As one file, to halve the work: the single header's test is the one that links two.
    configure(route, "-DCMAKE_UNITY_BUILD=ON", f"-DTARGET=lockstep::{target}")
    cmake("--build", tmp_path)
    assert bool(list(tmp_path.rglob("liblockstep_compiled.a"))) == (target == "compiled")
    assert_trains(run, tmp_path / "consumer", "shm")
    assert_trains(run, tmp_path / "consumer", "gloo")


@pytest.mark.parametrize("route", ROUTES)
def test_consumer_gets_none_of_our_programs_flags_or_install_rules(route, configure, cmake, tmp_path):
    configure(route)
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).name: entry["command"] for entry in entries}
    assert sorted(commands) == ["lockstep.cpp", "main.cpp", "train.cpp"]  # The first is built only if it is linked.
    assert [word for word in commands["main.cpp"].split() if word.startswith(("-W", "-O", "-f"))] == []
    cmake("--install", tmp_path, "--prefix", tmp_path / "installed")
    assert not (tmp_path / "installed").exists()


def test_install_names_no_path_of_this_machine(routes, toolchain, build):
    installed = Path(routes["find_package"].partition("=")[2])
    text = "".join(file.read_text() for file in installed.rglob("*.cmake"))
    assert "lockstep::lockstep" in text
    for path in (ROOT, build, installed.parent, toolchain["torch"]):
        assert str(path) not in text


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def fake_libtorch(prefix, version, library="libtorch_cpu.so"):
    write(prefix / "share/cmake/Torch/TorchConfig.cmake", "")
    write(prefix / "share/cmake/Torch/TorchConfigVersion.cmake", f'set(PACKAGE_VERSION "{version}")\n')
    write(prefix / "lib" / library, "")


def old_ranges(prefix):
    fake_libtorch(prefix, "2.14.1")
    write(prefix / "include/range/v3/version.hpp", "#define RANGE_V3_MAJOR 0\n#define RANGE_V3_MINOR 11\n")


BROKEN = {
    "no LibTorch": (lambda prefix: None, "LibTorch was not found. Install one with `pip install torch`"),
    "old LibTorch": (lambda prefix: fake_libtorch(prefix, "2.9.1"), "LibTorch 2.10 or later is needed"),
    "static LibTorch": (
        lambda prefix: fake_libtorch(prefix, "2.14.1", "libtorch_cpu.a"),
        "a shared LibTorch is needed",
    ),
    "no range-v3": (lambda prefix: fake_libtorch(prefix, "2.14.1"), "range-v3 was not found. Install it"),
    "old range-v3": (old_ranges, "range-v3 0.12 or later is needed"),
}


def assert_one_error(done, message):
    assert done.returncode != 0
    assert done.stdout.count("CMake Error") == 1, done.stdout
    assert f"lockstep: {message}" in " ".join(done.stdout.split())


@pytest.mark.parametrize("route", ["find_package", "add_subdirectory"])
@pytest.mark.parametrize("case", BROKEN)
def test_unusable_dependency_is_one_message(case, route, configure, tmp_path):
    prepare, message = BROKEN[case]
    prepare(tmp_path / "prefix")
    hide_system = f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    assert_one_error(configure(route, *hide_system, prefixes=[tmp_path / "prefix"], check=False), message)


def test_old_compiler_is_one_message(configure, tmp_path):
    write(tmp_path / "age.cmake", "set(CMAKE_CXX_COMPILER_VERSION 10.5.0)\n")
    done = configure("find_package", f"-DCMAKE_PROJECT_consumer_INCLUDE={tmp_path}/age.cmake", check=False)
    assert_one_error(done, "g++ 11 or clang 14 or later is needed")


def link(toolchain, objects, program):
    folder = toolchain["torch"] / "lib"
    libraries = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lstdc++", "-ltorch", "-ltorch_cpu", "-lc10"]
    return call(toolchain["compiler"], *objects, *libraries, "-o", program, check=False)


@pytest.fixture(scope="module")
def bare_objects(toolchain, tmp_path_factory):
    """By backend, the consumer's two files, compiled against the single header with the flags of docs/install.md."""
    folder = tmp_path_factory.mktemp("bare")
    # A conda prefix holds many libraries, so only the folders of these two are put on the path.
    for name in ("ATen", "c10", "caffe2", "fmt", "torch"):
        (folder / name).symlink_to(toolchain["torch"] / "include" / name)
    for name in ("concepts", "meta", "range", "std"):
        (folder / name).symlink_to(toolchain["ranges"] / name)
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/single_include"]
    flags += [f"-isystem{folder}", f"-isystem{folder}/torch/csrc/api/include"]
    switches = {"shm": [], "gloo": ["-DLOCKSTEP_WITH_GLOO=1", "-DUSE_C10D_GLOO", f"-I{ROOT}/include/gloo_stand_ins"]}

    def compiled(name, backend):
        output = folder / f"{name}-{backend}.o"
        call(toolchain["compiler"], *flags, *switches[backend], "-c", CONSUMER / f"{name}.cpp", "-o", output)
        return output

    return {backend: [compiled(name, backend) for name in ("main", "train")] for backend in switches}


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_single_header_trains_from_two_files(backend, bare_objects, toolchain, run, tmp_path):
    done = link(toolchain, bare_objects[backend], tmp_path / "consumer")
    assert done.returncode == 0, done.stdout
    assert_trains(run, tmp_path / "consumer", backend)


@pytest.mark.parametrize("backend", ["GLOO", "NCCL"])
def test_a_backends_switch_asks_for_that_of_libtorch(toolchain, backend):
    command = [toolchain["compiler"], "-E", f"-DLOCKSTEP_WITH_{backend}=1", ROOT / "include/lockstep/config.hpp"]
    done = call(*command, check=False)
    assert done.returncode != 0 and f"-DUSE_C10D_{backend}" in done.stdout
    call(*command, f"-DUSE_C10D_{backend}")


@pytest.mark.ci
def test_files_with_different_switches_do_not_link(bare_objects, toolchain, tmp_path):
    done = link(toolchain, [bare_objects["shm"][0], bare_objects["gloo"][1]], tmp_path / "consumer")
    assert done.returncode != 0
    assert "train(lockstep::shm_only" in done.stdout
