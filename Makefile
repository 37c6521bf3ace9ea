DATA ?= ../shared/data
VENV ?= .venv
UV_HOME ?= .uv
BIN := $(VENV)/bin
UV := $(UV_HOME)/bin/uv

# uv compiles no bytecode, and without it every import takes three times as long. Container images
# often set this variable.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-fast lint bench bench-precise bench-station bench-planar

run: $(VENV)/installed
	$(BIN)/python -m diss_jax.main --config=configs/alpha05.py

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m "not release"

test-fast: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m "not slow"

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed .venv-peer/installed .venv-sleap/installed
	$(BIN)/python -m benchmarks.speed \
		--torch_python=.venv-peer/bin/python --sleap_python=.venv-sleap/bin/python

bench-precise: $(VENV)/installed .venv-sleap/installed .venv-yolo/installed
	$(BIN)/python -m benchmarks.precise.fasteners --data=$(DATA) --yolo_python=.venv-yolo/bin/python
	$(BIN)/python -m benchmarks.precise.detection --data=$(DATA)
	$(BIN)/python -m benchmarks.precise.accuracy --data=$(DATA) --sleap_python=.venv-sleap/bin/python
	$(BIN)/python -m benchmarks.precise.ablation
	$(BIN)/python -m benchmarks.precise.ablation --labels=25

bench-station: $(VENV)/installed
	$(BIN)/python -m benchmarks.station.normals --data=$(DATA)/keypoints
	$(BIN)/python -m benchmarks.station.capture_faults $(DATA)/studs/panels
	$(BIN)/python -m benchmarks.station.verdicts $(DATA)/studs/panels

bench-planar: $(VENV)/installed
	$(BIN)/python -m benchmarks.planar.accuracy --mrcal_python=/usr/bin/python3
	$(BIN)/python -m benchmarks.planar.speed
	$(BIN)/python -m benchmarks.planar.gauging --data=$(DATA)/planar
	$(BIN)/python -m benchmarks.planar.gauging_speed

# Any Python can install uv. It runs outside the checkout, where pyenv would refuse to start
# without the version in .python-version.
$(UV):
	cd / && { python3 -m venv "$(abspath $(UV_HOME))" && "$(abspath $(UV_HOME))/bin/pip" install --quiet uv \
		|| python3 -m pip install --quiet --upgrade --target="$(abspath $(UV_HOME))" uv; }

# uv finds the interpreter of .python-version, and downloads it if it is absent.
$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed $(VENV)

$(VENV)/installed: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	$(UV) pip install --quiet --python=$(VENV) --constraint=constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import diss_jax.experiments.train, planar_jax.experiments.demo'  # caches bytecode
	touch $@

.venv-peer/installed: | $(UV)
	$(UV) venv --quiet --clear .venv-peer
	$(UV) pip install --quiet --python=.venv-peer torch==2.16.0 numpy
	touch $@

.venv-yolo/installed: | $(UV)
	$(UV) venv --quiet --clear --python=3.13 .venv-yolo
	$(UV) pip install --quiet --python=.venv-yolo ultralytics==8.4.190 huggingface_hub safetensors
	touch $@

# sleap-nn 0.3.5 requires Python below 3.14.
.venv-sleap/installed: | $(UV)
	$(UV) venv --quiet --clear --python=3.13 .venv-sleap
	$(UV) pip install --quiet --python=.venv-sleap sleap-nn==0.3.5
	touch $@
