#include "llama_options.hpp"

namespace backplane {

std::span<const LlamaOptionGroup> llama_option_table() {
    using enum LlamaOptionGroup::Fate;
    constexpr const char *with_model = "run,chat,serve,bench,perplexity";
    constexpr const char *generating = "run,chat,serve";
    constexpr const char *command_line = "run,chat";
    constexpr const char *conversing = "chat,serve";

    // clang-format off
    static const LlamaOptionGroup table[] = {
        {honoured, with_model, "Threads, context, batch and placement", {
            {"-t,--threads", "N", "THREADS"}, {"-c,--ctx-size,-ctx", "N", "CTX_SIZE"},
            {"-b,--batch-size", "N", "BATCH"}, {"-dev,--device", "LIST", "DEVICE"},
            {"-ngl,--gpu-layers,--n-gpu-layers", "N", "N_GPU_LAYERS"},
            {"-cmoe,--cpu-moe", "", "CPU_MOE"}, {"-ncmoe,--n-cpu-moe", "N", "N_CPU_MOE"},
            {"-ot,--override-tensor", "LIST", "OVERRIDE_TENSOR"},
            {"-ts,--tensor-split", "LIST", "TENSOR_SPLIT"}, {"-mg,--main-gpu", "N", "MAIN_GPU"},
        }},
        {honoured, with_model, "`row` and `tensor` split by layers too", {
            {"-sm,--split-mode", "MODE", "SPLIT_MODE"},
        }},
        {honoured, with_model,
         "Keys and values share one type, which either flag sets. Other types become the nearer "
         "of f16 and q8_0", {
            {"-ctk,--cache-type-k", "TYPE", "CACHE_TYPE_K"},
            {"-ctv,--cache-type-v", "TYPE", "CACHE_TYPE_V"},
        }},
        {honoured, with_model, "The model. A URL must be on Hugging Face", {
            {"-m,--model", "MODEL", "MODEL"}, {"-hf,-hfr,--hf-repo", "REPO", "HF_REPO"},
            {"-mu,--model-url", "URL", "MODEL_URL"}, {"-hff,--hf-file", "FILE", "HF_FILE"},
            {"-hft,--hf-token", "TOKEN"}, {"--offline", "", "OFFLINE"},
            {"--models-dir", "DIR", "MODELS_DIR"}, {"--mlock", "", "MLOCK"},
            {"--no-mmap", "", "MMAP", "", "--mmap"}, {"-lm,--load-mode", "MODE", "LOAD_MODE"},
        }},
        {honoured, with_model, "They change the model's metadata", {
            {"--override-kv", "LIST"}, {"--rope-scaling", "TYPE", "ROPE_SCALING_TYPE"},
            {"--rope-scale", "X", "ROPE_SCALE"}, {"--rope-freq-base", "X", "ROPE_FREQ_BASE"},
            {"--rope-freq-scale", "X", "ROPE_FREQ_SCALE"},
            {"--yarn-orig-ctx", "N", "YARN_ORIG_CTX"}, {"--yarn-beta-slow", "X", "YARN_BETA_SLOW"},
            {"--yarn-beta-fast", "X", "YARN_BETA_FAST"},
        }},
        {honoured, with_model, "Messages", {
            {"-v,--verbose,--log-verbose"},
            {"-lv,--verbosity,--log-verbosity", "N", "LOG_VERBOSITY"}, {"--log-disable"},
            {"--log-file", "FILE", "LOG_FILE"},
        }},
        {honoured, generating, "Adapters and draft models", {
            {"--lora", "FILE"}, {"--lora-scaled", "LIST"},
            {"-md,--model-draft,--spec-draft-model", "MODEL", "SPEC_DRAFT_MODEL"},
            {"-hfd,-hfrd,--hf-repo-draft,--spec-draft-hf", "REPO", "SPEC_DRAFT_HF_REPO"},
        }},
        {honoured, generating,
         "Sampling and stopping. For `serve` they are the defaults of requests", {
            {"-n,--n-predict,--predict", "N", "N_PREDICT"}, {"-r,--reverse-prompt", "TEXT"},
            {"-s,--seed", "N"}, {"--ignore-eos"}, {"--temp,--temperature", "T"},
            {"--top-k", "N", "TOP_K"}, {"--top-p", "P"}, {"--min-p", "P"}, {"--repeat-last-n", "N"},
            {"--repeat-penalty", "X"}, {"--presence-penalty", "X"}, {"--frequency-penalty", "X"},
            {"-l,--logit-bias", "TOKEN+BIAS"}, {"--samplers", "LIST"},
            {"--sampler-seq,--sampling-seq", "LETTERS"}, {"-e,--escape"}, {"--no-escape"},
        }},
        {honoured, command_line,
         "The text, and the form of the answer. A server's clients send a grammar with each "
         "request", {
            {"-p,--prompt", "TEXT"}, {"-f,--file,-bf,--binary-file", "FILE"}, {"--grammar", "GBNF"},
            {"--grammar-file", "FILE"}, {"-j,--json-schema", "SCHEMA"},
            {"-jf,--json-schema-file", "FILE"},
        }},
        {honoured, "run", "Raw text", {
            {"--no-display-prompt", "", "", "", "--display-prompt"},
        }},
        {honoured, "chat", "A conversation. Any of these makes `run` a `chat`", {
            {"-cnv,--conversation"}, {"-i,--interactive"}, {"-if,--interactive-first"},
            {"-st,--single-turn"}, {"-sys,--system-prompt", "TEXT"},
            {"-sysf,--system-prompt-file", "FILE"},
            {"--no-show-timings", "", "SHOW_TIMINGS", "", "--show-timings"}, {"--image", "FILE"},
        }},
        {honoured, conversing,
         "Templates, reasoning and images. Any of these makes `run` a `chat`", {
            {"--chat-template", "NAME", "CHAT_TEMPLATE"},
            {"--chat-template-file", "FILE", "CHAT_TEMPLATE_FILE"},
            {"--chat-template-kwargs", "JSON", "CHAT_TEMPLATE_KWARGS"},
            {"-rea,--reasoning", "on|off|auto", "REASONING"},
            {"--reasoning-format", "FORMAT", "THINK"}, {"--reasoning-budget", "N", "THINK_BUDGET"},
            {"-mm,--mmproj", "FILE", "MMPROJ"}, {"--image-max-tokens", "N", "IMAGE_MAX_TOKENS"},
            {"--no-mmproj,--no-mmproj-auto", "", "MMPROJ_AUTO", "", "--mmproj-auto"},
        }},
        {honoured, "serve", "The server", {
            {"--host", "ADDRESS", "HOST"}, {"--port", "N", "PORT"}, {"-a,--alias", "NAME", "ALIAS"},
            {"--api-key", "KEY", "API_KEY"}, {"--api-key-file", "FILE", "API_KEY_FILE"},
            {"--cors-origins", "LIST", "CORS_ORIGINS"},
            {"--no-webui,--no-ui", "", "UI", "", "--webui"}, {"--models-max", "N", "MODELS_MAX"},
            {"--sleep-idle-seconds", "SECONDS"}, {"--embedding,--embeddings", "", "EMBEDDINGS"},
            {"--rerank,--reranking", "", "RERANKING"}, {"--pooling", "TYPE", "POOLING"},
            {"--embd-normalize", "N"},
        }},
        {accepted, command_line, "It makes `chat` a `run`", {
            {"-no-cnv,--no-conversation", "", "", "", "-cnv"},
        }},
        {accepted, with_model,
         "Attention is always fused, templates are always Jinja, and weights are mapped", {
            {"-fa,--flash-attn", "[on|off|auto]"}, {"--jinja"}, {"--mmap"},
        }},
        {accepted, with_model,
         "Threads follow -t, and run where taskset, nice and numactl put them", {
            {"-tb,--threads-batch", "N"}, {"-C,--cpu-mask", "MASK"}, {"-Cr,--cpu-range", "RANGE"},
            {"--cpu-strict", "0|1"}, {"--prio", "N"}, {"--poll", "N"},
            {"-Cb,--cpu-mask-batch", "MASK"}, {"-Crb,--cpu-range-batch", "RANGE"},
            {"--cpu-strict-batch", "0|1"}, {"--prio-batch", "N"}, {"--poll-batch", "N"},
            {"--numa", "TYPE"},
        }},
        {accepted, with_model, "Steps, weights and scratch memory are fitted to the devices", {
            {"-ub,--ubatch-size", "N"}, {"-fit,--fit", "[on|off]"}, {"-fitt,--fit-target", "LIST"},
            {"-fitc,--fit-ctx", "N"}, {"-kvo,--kv-offload"}, {"-nkvo,--no-kv-offload"},
            {"--op-offload"}, {"--no-op-offload"}, {"--repack"}, {"-nr,--no-repack"}, {"--no-host"},
            {"-dio,--direct-io"}, {"-ndio,--no-direct-io"}, {"--warmup"}, {"--no-warmup"},
            {"--check-tensors"}, {"-bs,--backend-sampling"},
        }},
        {accepted, generating,
         "All answers share steps and one paged cache, which keeps every prefix that it has room"
         " for. Each may fill the whole context", {
            {"-np,--parallel", "N"}, {"-cb,--cont-batching"}, {"-nocb,--no-cont-batching"},
            {"-kvu,--kv-unified"}, {"-no-kvu,--no-kv-unified"}, {"--cache-prompt"},
            {"--no-cache-prompt"}, {"--cache-reuse", "N"}, {"-cram,--cache-ram", "N"},
            {"--cache-idle-slots"}, {"--no-cache-idle-slots"},
            {"-sps,--slot-prompt-similarity", "X"},
            {"-ctxcp,--ctx-checkpoints,--swa-checkpoints", "N"},
            {"-cms,--checkpoint-min-step", "N"}, {"--swa-full"}, {"-dt,--defrag-thold", "N"},
            {"--no-context-shift", "", "", "", "--context-shift"}, {"--keep", "N"},
            {"--prompt-cache", "FILE"}, {"--prompt-cache-all"}, {"--prompt-cache-ro"},
        }},
        {accepted, generating,
         "Drafts are as long as pays, and a draft model runs where the other does", {
            {"--spec-default"}, {"--spec-type", "LIST"},
            {"--spec-draft-n-max,--draft,--draft-n,--draft-max", "N"},
            {"--spec-draft-n-min,--draft-min,--draft-n-min", "N"},
            {"--spec-draft-p-split,--draft-p-split", "P"},
            {"--spec-draft-p-min,--draft-p-min", "P"}, {"--spec-draft-backend-sampling"},
            {"--no-spec-draft-backend-sampling"},
            {"-devd,--device-draft,--spec-draft-device", "LIST"},
            {"-ngld,--gpu-layers-draft,--n-gpu-layers-draft,--spec-draft-ngl", "N"},
            {"-cd,--ctx-size-draft", "N"},
            {"-otd,--override-tensor-draft,--spec-draft-override-tensor", "LIST"},
            {"-cmoed,--cpu-moe-draft,--spec-draft-cpu-moe"},
            {"-ncmoed,--n-cpu-moe-draft,--spec-draft-n-cpu-moe,--spec-draft-ncmoe", "N"},
            {"-ctkd,--cache-type-k-draft,--spec-draft-type-k", "TYPE"},
            {"-ctvd,--cache-type-v-draft,--spec-draft-type-v", "TYPE"},
            {"-td,--threads-draft,--spec-draft-threads", "N"},
            {"-tbd,--threads-batch-draft,--spec-draft-threads-batch", "N"},
            {"-Cd,--cpu-mask-draft,--spec-draft-cpu-mask", "MASK"},
            {"-Crd,--cpu-range-draft,--spec-draft-cpu-range", "RANGE"},
            {"--cpu-strict-draft,--spec-draft-cpu-strict", "0|1"},
            {"--prio-draft,--spec-draft-prio", "N"}, {"--poll-draft,--spec-draft-poll", "N"},
            {"-Cbd,--cpu-mask-batch-draft,--spec-draft-cpu-mask-batch", "MASK"},
            {"--cpu-strict-batch-draft,--spec-draft-cpu-strict-batch", "0|1"},
            {"--prio-batch-draft,--spec-draft-prio-batch", "N"},
            {"--poll-batch-draft,--spec-draft-poll-batch", "N"},
        }},
        {accepted, generating, "Prompt lookup tunes itself", {
            {"-lcs,--lookup-cache-static", "FILE"}, {"-lcd,--lookup-cache-dynamic", "FILE"},
            {"--spec-ngram-mod-n-min", "N"}, {"--spec-ngram-mod-n-max", "N"},
            {"--spec-ngram-mod-n-match", "N"}, {"--spec-ngram-simple-size-n", "N"},
            {"--spec-ngram-simple-size-m", "N"}, {"--spec-ngram-simple-min-hits", "N"},
            {"--spec-ngram-map-k-size-n", "N"}, {"--spec-ngram-map-k-size-m", "N"},
            {"--spec-ngram-map-k-min-hits", "N"}, {"--spec-ngram-map-k4v-size-n", "N"},
            {"--spec-ngram-map-k4v-size-m", "N"}, {"--spec-ngram-map-k4v-min-hits", "N"},
            {"--spec-ngram-size-n", "N"}, {"--spec-ngram-size-m", "N"},
            {"--spec-ngram-min-hits", "N"},
        }},
        {accepted, generating, "They only tune samplers that are off", {
            {"--xtc-threshold", "X"}, {"--dry-base", "X"}, {"--dry-allowed-length", "N"},
            {"--dry-penalty-last-n", "N"}, {"--dry-sequence-breaker", "TEXT"},
            {"--adaptive-decay", "X"}, {"--dynatemp-exp", "X"}, {"--mirostat-lr", "X"},
            {"--mirostat-ent", "X"},
        }},
        {accepted, generating, "A projector is found beside its model, and placed with it", {
            {"--mmproj-auto"}, {"--mmproj-offload"}, {"--no-mmproj-offload"},
            {"--mtmd-batch-max-tokens", "N"},
        }},
        {accepted, generating,
         "The terminal and the log have one form, and a paste is one message", {
            {"-co,--color", "[on|off|auto]"}, {"--display-prompt"}, {"--verbose-prompt"},
            {"--show-timings"}, {"--perf"}, {"--no-perf"}, {"-ptc,--print-token-count", "N"},
            {"-mli,--multiline-input"}, {"--simple-io"}, {"--log-colors", "[on|off|auto]"},
            {"--log-prefix"}, {"--no-log-prefix"}, {"--log-timestamps"}, {"--no-log-timestamps"},
        }},
        {accepted, generating, "They turn off what is never on, or the reverse", {
            {"--no-skip-chat-parsing", "", "", "", "--skip-chat-parsing"}, {"--prefill-assistant"},
            {"--models-autoload"}, {"-no-ag,--no-agent", "", "", "", "--agent"},
            {"--no-ui-mcp-proxy,--no-webui-mcp-proxy", "", "", "", "--ui-mcp-proxy"},
            {"--no-cors-credentials"},
        }},
        {accepted, "serve",
         "The page and /metrics are always served, and have what /slots and /props would tell. "
         "Limits on time are fixed", {
            {"--webui,--ui"}, {"--metrics"}, {"--slots"}, {"--no-slots"}, {"--props"},
            {"--tags", "LIST"}, {"--threads-http", "N"}, {"-to,--timeout", "SECONDS"},
            {"--sse-ping-interval", "SECONDS"}, {"--cors-methods", "LIST"},
            {"--cors-headers", "LIST"}, {"--cors-credentials"},
        }},
        {accepted, "serve", "The page keeps its settings in the browser", {
            {"--ui-config,--webui-config", "JSON"},
            {"--ui-config-file,--webui-config-file", "FILE"},
        }},
        {refused, generating, "this sampler is not supported; use --top-k, --top-p and --min-p", {
            {"--top-nsigma,--top-n-sigma", "X", "", "-1|0"},
            {"--typical,--typical-p", "P", "", "1"}, {"--xtc-probability", "P", "", "0"},
            {"--adaptive-target", "X", "", "-1"}, {"--dynatemp-range", "X", "", "0"},
            {"--mirostat", "N", "", "0"},
        }},
        {refused, generating, "DRY is not supported; use --repeat-penalty or --presence-penalty", {
            {"--dry-multiplier", "X", "", "0"},
        }},
        {refused, with_model,
         "YaRN has its published form here; set it with --rope-scaling yarn, --rope-scale and "
         "--yarn-orig-ctx", {
            {"--yarn-ext-factor", "X", "YARN_EXT_FACTOR", "-1|1"},
            {"--yarn-attn-factor", "X", "YARN_ATTN_FACTOR", "-1|1"},
            {"-gan,--grp-attn-n", "N", "GRP_ATTN_N", "1"},
            {"-gaw,--grp-attn-w", "N", "GRP_ATTN_W", "512"},
        }},
        {refused, generating,
         "a full context is never shifted; use a larger -c, or `chat`, which drops the oldest "
         "turns", {
            {"--context-shift", "", "CONTEXT_SHIFT"},
        }},
        {refused, generating,
         "control tokens are never printed; --json lists the ids of all tokens", {
            {"-sp,--special"},
        }},
        {refused, generating,
         "templates are always Jinja; for one of llama.cpp's own formats, use --chat-template "
         "NAME", {
            {"--no-jinja", "", "JINJA", "", "--jinja"},
        }},
        {refused, generating,
         "text is put around a message only by a template; use `chat` with --chat-template-file "
         "FILE", {
            {"--in-prefix", "TEXT"}, {"--in-suffix", "TEXT"}, {"--in-prefix-bos"},
        }},
        {refused, generating, "reasoning ends without a message; use --reasoning-budget alone", {
            {"--reasoning-budget-message", "TEXT", "THINK_BUDGET_MESSAGE"},
        }},
        {refused, generating,
         "the template decides how much reasoning later turns see; set its variable with --chat-"
         "template-kwargs", {
            {"--reasoning-preserve", "", "REASONING_PRESERVE"}, {"--no-reasoning-preserve"},
        }},
        {refused, generating,
         "calls of tools are always parsed; use --reasoning-format none, or /v1/completions for "
         "the raw text", {
            {"--skip-chat-parsing", "", "SKIP_CHAT_PARSING"},
        }},
        {refused, generating, "control vectors are not supported; use a LoRA adapter with --lora", {
            {"--control-vector", "FILE"}, {"--control-vector-scaled", "LIST"},
            {"--control-vector-layer-range", "START"},
        }},
        {refused, generating, "only text and images are supported; use --image", {
            {"--audio", "FILE"}, {"--video", "FILE"},
        }},
        {refused, generating,
         "an image is never enlarged beyond what its model asks for; scale the image up instead", {
            {"--image-min-tokens", "N", "IMAGE_MIN_TOKENS", "-1"},
        }},
        {refused, generating,
         "models are downloaded only from Hugging Face; use -hf OWNER/REPO, or download the file"
         " and give its path", {
            {"-dr,--docker-repo", "REPO", "DOCKER_REPO"},
            {"-mmu,--mmproj-url", "URL", "MMPROJ_URL"},
        }},
        {refused, generating,
         "there are no presets; name the model with -hf OWNER/REPO, such as -hf ggml-org/gpt-"
         "oss-20b-GGUF", {
            {"--gpt-oss-20b-default"}, {"--gpt-oss-120b-default"}, {"--vision-gemma-4b-default"},
            {"--vision-gemma-12b-default"}, {"--embd-gemma-default"}, {"--fim-qwen-1.5b-default"},
            {"--fim-qwen-3b-default"}, {"--fim-qwen-7b-default"}, {"--fim-qwen-7b-spec"},
            {"--fim-qwen-14b-spec"}, {"--fim-qwen-30b-default"},
        }},
        {refused, with_model,
         "machines work together through MPI; start them with mpirun, and add --cluster", {
            {"--rpc", "SERVERS", "RPC"},
        }},
        {refused, generating,
         "prompts are never logged; `/apply-template` and `backplane tokenize` show one", {
            {"--log-prompts-dir", "DIR"},
        }},
        {refused, generating,
         "packages install the completions; they are in packaging/completions", {
            {"--completion-bash"},
        }},
        {refused, command_line, "answers go to standard output; redirect that to the file", {
            {"-o,--output,--output-file", "FILE"},
        }},
        {refused, command_line,
         "`chat` loads the model itself; to talk to a server, open its address in a browser", {
            {"--server-base", "URL"},
        }},
        {refused, "serve",
         "the server speaks plain HTTP at the root of its own port; put a reverse proxy such as "
         "nginx or Caddy before it", {
            {"--ssl-key-file", "FILE", "SSL_KEY_FILE"},
            {"--ssl-cert-file", "FILE", "SSL_CERT_FILE"}, {"--api-prefix", "PREFIX", "API_PREFIX"},
            {"--path", "DIR", "STATIC_PATH"}, {"--reuse-port", "", "REUSE_PORT"},
        }},
        {refused, "serve",
         "the server runs no tools and opens no files for its clients; send `tools` with a "
         "request and run them in the client, and send images as data URLs", {
            {"--tools", "LIST", "TOOLS"}, {"-ag,--agent", "", "AGENT"},
            {"--mcp-servers-config", "FILE", "MCP_SERVERS_CONFIG"},
            {"--mcp-servers-json", "JSON", "MCP_SERVERS_JSON"},
            {"--ui-mcp-proxy,--webui-mcp-proxy", "", "UI_MCP_PROXY"}, {"--media-path", "DIR"},
        }},
        {refused, "serve",
         "the cache is not saved; it keeps prefixes in memory, as many as --cache-tokens allows", {
            {"--slot-save-path", "DIR"},
        }},
        {refused, "serve",
         "every model is loaded when it is asked for, with the server's flags; use --models-dir "
         "DIR, and a server of its own for a model that needs other flags", {
            {"--models-preset", "FILE", "MODELS_PRESET"},
            {"--no-models-autoload", "", "MODELS_AUTOLOAD", "", "--models-autoload"},
        }},
        {refused, "serve",
         "a last message of the assistant is continued; send `continue_final_message: false` "
         "with the request", {
            {"--no-prefill-assistant", "", "PREFILL_ASSISTANT", "", "--prefill-assistant"},
        }},
        {refused, "serve",
         "/infill puts the prefix first; for another order, send the prompt to /v1/completions", {
            {"--spm-infill"},
        }},
        {refused, "serve",
         "adapters apply from the start; use --lora-scaled FILE:0, and send `lora` with a "
         "request", {
            {"--lora-init-without-apply"},
        }},
    };
    // clang-format on
    return table;
}

} // namespace backplane
