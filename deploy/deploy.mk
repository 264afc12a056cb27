# Triton, Kubernetes and load tests. Included by the Makefile, which sets DEV and PYTHON.

TOOLS := $(CURDIR)/.tools
TRITON := $(TOOLS)/triton/pytriton/tritonserver/bin/tritonserver
K8S := $(TOOLS)/k8s/bin/kube-apiserver
GHZ := $(TOOLS)/bin/ghz
WEED := $(TOOLS)/conda/bin/weed
GDAL := $(TOOLS)/gdal/bin/gdalinfo
PROMTOOL := $(TOOLS)/bin/promtool
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge

KUBECTL ?= kubectl
SECRETS_DIR ?= $(CURDIR)/.secrets
GATEWAY_NAMES ?=

# $(call need,PROGRAM,WHAT FOR)
need = @command -v $(1) >/dev/null || { echo "Install $(1) first: it fetches $(2)." >&2; exit 1; }

.PHONY: tools triton k8s-check k8s-secrets load

# The programs that the external and triton tests need.
tools: $(TRITON) $(K8S) $(GHZ) $(PROMTOOL) $(WEED) $(GDAL)

triton: $(TRITON)

k8s-check: $(DEV) $(K8S) $(PROMTOOL) $(TRITON)
	$(PYTHON) -m pytest -m "" tests/deploy/test_k8s_*.py tests/deploy/test_alerts.py

# Acts on the current cluster of $(KUBECTL).
k8s-secrets:
	deploy/k8s/secrets.sh "$(SECRETS_DIR)" $(GATEWAY_NAMES)
	$(KUBECTL) apply -f deploy/k8s/base/namespace.yaml
	$(KUBECTL) apply --server-side -k "$(SECRETS_DIR)"

load: $(DEV) $(GHZ)
	$(PYTHON) -m benchmarks.load --ghz "$(GHZ)" $(ARGS)

# Apart from the .venv, as the wheel asks for numpy 1. Only its programs are used.
$(TRITON): | $(DEV)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target "$(TOOLS)/triton" nvidia-pytriton==0.7.0

$(K8S):
	$(call need,micromamba,the Kubernetes API server and grpcurl)
	$(CONDA) --prefix "$(TOOLS)/k8s" \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 kustomize=5.8.1 grpcurl=1.9.3

$(WEED):
	$(call need,micromamba,an S3 server)
	$(CONDA) --prefix "$(TOOLS)/conda" seaweedfs

$(GDAL):
	$(call need,micromamba,GDAL programs)
	$(CONDA) --prefix "$(TOOLS)/gdal" 'libgdal-core>=3.12'

$(GHZ):
	$(call need,go,ghz)
	GOBIN="$(TOOLS)/bin" CGO_ENABLED=0 go install github.com/bojand/ghz/cmd/ghz@v0.121.0

# Unpacked, since installing Debian's package would start a Prometheus server.
$(PROMTOOL):
	@mkdir -p "$(@D)"
	@if command -v promtool >/dev/null; then ln -sf "$$(command -v promtool)" "$@"; exit; fi; \
	command -v apt-get >/dev/null || { echo "Install promtool first: it tests the alert rules." >&2; exit 1; }; \
	set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; cd "$$work"; mkdir -p lists/partial; \
	apt="apt-get -qq -o Dir::State::Lists=$$work/lists -o Dir::Cache=$$work -o APT::Sandbox::User=$$(id -un)"; \
	$$apt update 2>/dev/null; $$apt download promtool 2>/dev/null || $$apt download prometheus; \
	dpkg-deb --extract ./*.deb .; cp usr/bin/promtool "$@"
