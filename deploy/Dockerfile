# From the repository's root:
#   docker build -f deploy/Dockerfile -t sgl-eagle3:0.1.0 .

FROM lmsysorg/sglang:v0.5.23

# SGLang brings all that the plugin needs. With --no-deps, pip cannot replace any of it.
RUN --mount=type=bind,target=/source,rw \
    python3 -m pip install --no-cache-dir --no-deps /source

# The models and the compiled kernels go to ~/.cache. Only that and /tmp need to be writable.
RUN useradd --uid 10001 --user-group --create-home sglang
ENV HOME=/home/sglang USER=sglang
WORKDIR /home/sglang
USER 10001:10001
