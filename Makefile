PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
PIP := -m pip install --quiet
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
PYTEST := $(BIN)/pytest -q -n 2 -rs

# The slower tests. Each group has a target, such as test-viewer, and `make test` runs all that is in no group.
GROUPS := bucket commands docs formats stress viewer
TESTS_bucket := $(wildcard tests/storage/test_bucket_*.py) tests/storage/test_stalls.py
TESTS_commands := tests/cli tests/cluster tests/server
TESTS_docs := tests/project/test_docs.py tests/examples
TESTS_formats := tests/formats tests/adapters
TESTS_stress := tests/model tests/replay/test_buffer.py tests/storage/test_durability.py tests/storage/test_sweep.py
TESTS_viewer := tests/viewer

.PHONY: test test-all $(GROUPS:%=test-%)
.PHONY: docs demo lint tools soak bench lerobot-check install-check lowest-check newest-check

demo: .venv/.demo
	rm -rf runs/demo
	$(BIN)/rollstore ingest runs/demo ALE/Pong-v5 --episodes 3 --seed 0
	$(BIN)/rollstore info runs/demo
	$(BIN)/rollstore query runs/demo "select id, start, stop, total_reward, seed from episodes"
	$(BIN)/python examples/stream.py runs/demo

test: .venv/.test
	$(PYTEST) $(addprefix --ignore=,$(foreach group,$(GROUPS),$(TESTS_$(group))))

$(GROUPS:%=test-%): test-%: .venv/.test
	$(PYTEST) $(TESTS_$*)

test-all: test $(GROUPS:%=test-%)

lint: .venv/.test .tools/biome/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.tools/biome/bin/biome ci --error-on-warnings

docs: .venv/.test
	$(BIN)/python -m docs.api_page

tools: .tools/seaweedfs/.ready

soak: .venv/.test
	rm -rf runs/soak && mkdir -p runs/soak
	$(BIN)/python -m tests.soak runs/soak/store --kills 2000 --pace 40
	$(BIN)/python -m tests.sweep runs/soak/sweep --rounds 2
	$(BIN)/python -m tests.fuzz --rounds 1000

bench: .venv/.bench tools .tools/lerobot/.ready .tools/torchrl/.ready .tools/loaders/.ready
	$(BIN)/python -m benchmarks $(ARGS)

lerobot-check: .venv/.test .tools/lerobot/.ready
	$(BIN)/python -m tests.peers.lerobot_check \
		env HF_HUB_OFFLINE=1 LD_LIBRARY_PATH="$(CURDIR)/.tools/ffmpeg/lib" .tools/lerobot/bin/python

install-check: .venv/.test
	$(BIN)/python -m tests.install

lowest-check: .venv/.test
	$(BIN)/python -m tests.install --lowest

newest-check: .venv/.test .tools/python313/.ready
	$(BIN)/python -m tests.install --python "$(CURDIR)/.tools/python313/bin/python"

.venv/.demo: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) 'pip>=25.1'
	$(BIN)/python $(PIP) --constraint constraints.txt --editable '.[atari]'
	touch $@

.venv/.test: .venv/.demo
	$(BIN)/python $(PIP) --constraint constraints.txt --group test --editable '.[atari,datasets,hdf5,hub,minari,ray,rlds,ros,s3,sb3,serve,trl,video,view,zarr]'
	touch $@

.venv/.bench: .venv/.test
	$(BIN)/python $(PIP) --constraint constraints.txt --group bench
	touch $@

.tools/python313/.ready:
	$(CONDA) "$(CURDIR)/$(@D)" python=3.13
	touch $@

.tools/seaweedfs/.ready:
	$(CONDA) "$(CURDIR)/$(@D)" seaweedfs=4.18
	touch $@

.tools/biome/.ready:
	$(CONDA) "$(CURDIR)/$(@D)" biome=2.4.10
	touch $@

# Each of these peers needs another PyTorch.
.tools/lerobot/.ready:
	$(CONDA) "$(CURDIR)/.tools/ffmpeg" ffmpeg=7
	$(PYTHON312) -m venv $(@D)
	$(@D)/bin/python $(PIP) 'lerobot[lancedb-convert]==0.7.1'
	touch $@

.tools/torchrl/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) torch==2.14.1 torchrl==0.15.0
	touch $@

# These three share one. stable-worldmodel imports OpenCV without requiring it, and zarr reads PushT.
# Streaming takes a file lock for each sample, which costs four times as much with filelock 4.
.tools/loaders/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) torch==2.14.1 torchvision==0.29.1 litdata==0.2.76 mosaicml-streaming==0.13.0 \
		'stable-worldmodel[format]==0.1.1' 'opencv-python-headless<4.12' 'zarr<3' filelock==3.18.0
	touch $@
