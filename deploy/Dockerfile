# From the repository's root: docker build -f deploy/Dockerfile -t triolet:0.1.0 .
FROM python:3.12-slim

# Triton builds its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source && rm -rf /source

RUN useradd --create-home --uid 1000 triolet && install -d -o triolet /home/triolet/.cache
USER 1000
# Models and compiled kernels.
ENV TRITON_CACHE_DIR=/home/triolet/.cache/triton
VOLUME /home/triolet/.cache
EXPOSE 8000
ENTRYPOINT ["triolet", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
