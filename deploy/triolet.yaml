# triolet serve --config deploy/triolet.yaml
# A key is a flag without its dashes. A flag on the command line wins.

host: 127.0.0.1
port: 8000
log-format: json
request-timeout: 300

# These go to every model, unless it has its own.
max-num-seqs: 16

models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: [chat, smol]
    max-model-len: 4096
    override-generation-config:
      temperature: 0.2
      max_tokens: 512
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embed
    auto-truncate: true
