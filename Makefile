PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
PROTOC := .venv-protoc/bin
PYTEST := $(BIN)/python -m pytest --dist worksteal

RELEASE := .venv-d1a72a5/ready
HANGS := .venv/frameworks .venv-mpich/ready .venv-old-torch/ready
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

# Tests lie as the source does, and the end of a file's name says what it costs.
JOBS := $(sort $(shell find tests -name 'test_*_jobs.py'))
SYSTEM := $(sort $(shell find tests -name 'test_*_system.py'))
FAST := $(sort $(filter-out $(JOBS) $(SYSTEM) tests/gpu/% tests/deploy/%, $(shell find tests -name 'test_*.py')))

# A crash, a hang, a restart, a killed launcher, workers without one, and the log afterwards.
SOME_JOBS := $(addprefix tests/, \
	records/test_kept_log_jobs.py::test_every_job_keeps_its_log_unasked \
	agent/test_run_jobs.py::test_children_never_outlive_the_launcher \
	agent/test_run_jobs.py::test_launchers_respawn_until_no_restart_is_left \
	agent/test_run_jobs.py::test_each_role_counts_its_own_ranks \
	core/diagnosis/test_stalls_jobs.py::test_the_cause_is_the_real_exception_or_the_stack_of_a_crash \
	telling/test_notify_jobs.py::test_a_stall_is_told_while_it_lasts_and_a_signal_still_sends_the_end \
	library/test_collectives_jobs.py)
STREAMS := $(addprefix tests/, core/blame/test_absent_tracker_jobs.py core/blame/test_faults_jobs.py \
	library/test_collectives_jobs.py library/client/test_joining_jobs.py)

.PHONY: demo test test-jobs test-public-grpc test-all test-gpu test-deploy lint proto proto-check simulate bench bench-hangs bench-quick

demo: .venv/product
	$(BIN)/tracker run -n 4 -- $(BIN)/python examples/hello.py

test: .venv/dev
	@$(PYTEST) -n 3 $(FAST) $(SOME_JOBS)

test-jobs: .venv/dev
	@$(PYTEST) -n 6 $(JOBS)

# The tests of streams again, with grpcio's private layer turned off.
test-public-grpc: .venv/dev
	$(PYTEST) -n 6 --public-grpc $(STREAMS)

# Needs root, and the programs that .ci/run installs. A skipped test fails here. tests/gpu runs on the stand-in.
test-all: .venv-pythons/ready $(HANGS)
	@$(PYTEST) -n 4 $(SYSTEM) tests/gpu --no-skips

# On real NCCL. It installs nothing, and takes the product from this checkout.
test-gpu: export REAL_GPU := 1
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/build/checkout$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	mkdir -p build/checkout && ln -sfn ../../proto build/checkout/tracker_proto
	$(GPU_PYTHON) tests/gpu/check_machine.py
	timeout --signal INT --kill-after 10 330 $(GPU_PYTHON) -m pytest -n 5 -v -rs \
		tests/core/diagnosis/test_hangs_system.py::test_on_nccl tests/gpu --ignore tests/gpu/test_training.py
	timeout --signal INT --kill-after 10 120 $(GPU_PYTHON) -m pytest -v -rs tests/gpu/test_training.py

# The recipes, on a real Kubernetes control plane, Compose and buildah. Needs root, and etcd.
test-deploy: .venv-deploy/ready .venv-pythons/ready .venv/dev
	PATH="$$PATH:$(CURDIR)/.venv-deploy/bin" $(PYTEST) -n 2 tests/deploy --no-skips

# mypy and import-linter find packages by their folder's name, so they see proto/ through a link.
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed && ln -sfn ../../proto build/typed/tracker_proto
	MYPYPATH=build/typed $(BIN)/mypy -p tracker -p worker -p tracker_proto -m cluster_tracker
	PYTHONPATH=build/typed $(BIN)/lint-imports --no-cache

# Only an old generator's output loads on every protobuf from 4.25 on. It needs Python 3.12 or earlier.
proto: .venv-protoc/ready
	rm -rf build/proto && mkdir -p build/proto
	PATH="$(PROTOC):$$PATH" $(PROTOC)/python -m grpc_tools.protoc -Itracker_proto=proto \
		--python_out=build/proto --mypy_out=quiet:build/proto $(patsubst proto/%,tracker_proto/%,$(wildcard proto/v1/*.proto))
	cp build/proto/tracker_proto/v1/* proto/v1/

proto-check: proto
	git diff --exit-code -- 'proto/v1/*_pb2.py*'

simulate: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m support.simulation --schedules 100000
	PYTHONPATH=tests $(BIN)/python -m support.simulation --schedules 20000 --healing
	PYTHONPATH=tests $(BIN)/python -m support.simulation --schedules 5000 --checks

bench: .venv-ft/ready .venv/frameworks $(RELEASE)
	$(BIN)/python -m benchmarks --plot docs/formation.png

# For example: make bench-hangs ARGS='--repeats 1 nccl-off mpi'
bench-hangs: $(HANGS)
	$(BIN)/python -m benchmarks.hangs $(ARGS)

bench-quick: .venv/frameworks $(RELEASE)
	mkdir -p build
	$(BIN)/python -m benchmarks --quick --plot build/formation.png

.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) -e .
	touch $@

.venv/dev: .venv/product
	$(BIN)/python $(PIP) -e '.[dev]'
	touch $@

.venv/frameworks: .venv/dev
	$(BIN)/python $(PIP) torch==2.13.0 xgboost-cpu jax selenium matplotlib kubernetes-validate \
		transformers accelerate lightning mpi4py uv 'dask[dataframe,distributed]' ipykernel
	touch $@

# The last release, from this repository's history, for the benchmarks to compare with.
$(RELEASE): .venv-%/ready:
	$(PYTHON) -m venv $(@D)
	git archive --prefix=$(@D)/source/ $* | tar -x
	$(@D)/bin/python $(PIP) './$(@D)/source[web,etcd,reflection]' grpcio-health-checking
	touch $@

# The oldest Python that the probe serves, the first that warns at a fork, and the newest.
.venv-pythons/ready:
	for version in 3.10 3.12 3.15; do micromamba create -qy -p $(CURDIR)/$(@D)/$$version -c conda-forge python=$$version || exit; done
	touch $@

# The oldest torch that the probe reads.
.venv-old-torch/ready:
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge python=3.11 'pytorch-cpu=2.5.*' 'libblas=*=*openblas'
	touch $@

# Debian's MPICH would compete with its Open MPI for the name mpirun.
.venv-mpich/ready:
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge mpich
	touch $@

.venv-deploy/ready:
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge kubernetes-server kubernetes-client docker-compose buildah
	touch $@

# NVIDIA's launcher, apart from the rest, because torch would load its NVML bindings.
.venv-ft/ready: .venv/frameworks
	$(BIN)/python $(PIP) --no-deps --upgrade --target $(@D) nvidia-resiliency-ext==0.4.1 nvidia-ml-py defusedxml
	touch $@

.venv-protoc/ready:
	$(PYTHON) -m venv .venv-protoc
	$(PROTOC)/python $(PIP) grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
	touch $@
