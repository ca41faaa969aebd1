# Any Debian 13 image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.13-slim-trixie

FROM ${BASE} AS build
# Resource names come from pci.ids, so it is pinned, and the image test checks the names it gives.
ARG PCI_IDS_VERSION=0.0~2025.06.09-1
RUN apt-get update && apt-get install -y --no-install-recommends "pci.ids=${PCI_IDS_VERSION}"
# The GPUs that NVIDIA's plugin names from its list of 2025.07.11, and this one lacks.
RUN sed -e '/^10de /a\\t2c31  GB203GL [RTX PRO 4500 Blackwell]' \
        -e '/^10de /a\\t2c34  GB203GL [RTX PRO 4000 Blackwell]' \
        -e '/^10de /a\\t2d83  GB207 [GeForce RTX 5050]' /usr/share/misc/pci.ids >/pci.ids
COPY requirements/runtime.txt /src/requirements/
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --only-binary :all: -r /src/requirements/runtime.txt
COPY pyproject.toml README.md /src/
COPY deviceplugin /src/deviceplugin
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps /src && /opt/venv/bin/pip uninstall -y pip

# The stand-in NVML, for the simulated overlay. Nothing loads it from where the image keeps it.
FROM ${BASE} AS simulator
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY requirements/dev.txt /
RUN python3 -m venv /venv && /venv/bin/pip install --no-cache-dir -c /dev.txt --target /header nvidia-nvml-dev
COPY deviceplugin/sim/fake_nvml.c /
RUN gcc -shared -fPIC -s -I/header/nvidia/cu13/include -Wl,-soname,libnvidia-ml.so.1 -o /fake-nvml.so /fake_nvml.c -ldl

FROM ${BASE}
# With a read-only root Python cannot cache bytecode, and the base image ships none.
RUN apt-get update && apt-get install -y --no-install-recommends libudev1 && rm -rf /var/lib/apt/lists/* \
 && python3 -m compileall -q -x '/(test|tests|idlelib|site-packages)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /pci.ids /usr/pci.ids
COPY --from=build /usr/share/doc/pci.ids/copyright /usr/share/doc/pci.ids/copyright
COPY --from=simulator /fake-nvml.so /usr/lib/deviceplugin/
COPY --from=build /opt/venv /opt/venv
# Each of gRPC's threads would otherwise get a malloc arena of its own.
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin MALLOC_ARENA_MAX=2
# Older GPU Operators run this name; newer ones run the entry point and pass `args` to it.
ENTRYPOINT ["nvidia-kubevirt-gpu-device-plugin"]
