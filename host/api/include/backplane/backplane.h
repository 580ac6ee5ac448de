/* libbackplane: runs language models on whatever hardware a machine has.
 *
 * Errors. A call that fails returns a status other than BP_OK, and leaves a sentence in `error`,
 * which may be NULL. The library never prints, exits or aborts.
 *
 * Versions. A program built with this header works with every later library of the same SONAME.
 * Structs only grow, at their end, and open with their size or come in a bp_array with a stride.
 * Set `struct_size` to the sizeof and all else to zero, which stands for the default. A library
 * that is older than the header answers BP_UNSUPPORTED if a field or a flag that it does not know
 * is set.
 *
 * Threads. Any thread may make any call, also at once, but nothing may be freed while it is in use.
 * Calls of bp_generate, bp_embed or bp_rerank on one model share its steps.
 */
#ifndef BACKPLANE_BACKPLANE_H
#define BACKPLANE_BACKPLANE_H

#include "backplane/plugin.h" /* bp_status, bp_error, bp_array, BP_LOG_*, BP_KIND_* */

#ifdef __cplusplus
extern "C" {
#endif

/* Rises with each release that adds to this header. */
#define BP_API_VERSION 3

uint32_t bp_api_version(void); /* of the library that is loaded */
const char *bp_release(void);  /* such as "1.2.0" */

/* Hears one message at a time, from any thread. */
typedef void bp_log_fn(void *context, uint32_t level, const char *message);

/* For the whole process: `log` gets the messages up to `level`. With NULL, as at first, they are
 * dropped. */
void bp_set_log(bp_log_fn *log, void *context, uint32_t level);

/* ---- Plugins and devices ------------------------------------------------------------------ */

typedef struct bp_runtime bp_runtime;

typedef struct bp_runtime_options {
    uint32_t struct_size;
    uint32_t kinds; /* a mask of BP_KIND_*; BP_KIND_CPU alone opens no GPU driver */

    /* "KEY=VALUE", ended by NULL. They override the settings files and the environment. */
    const char *const *settings;
} bp_runtime_options;

/* Finds and loads the plugins. `options` may be NULL. */
bp_status bp_runtime_open(const bp_runtime_options *options, bp_runtime **runtime, bp_error *error);

/* The plugins stay until the last of its models is freed. */
void bp_runtime_free(bp_runtime *runtime);

typedef struct bp_device_info {
    uint32_t struct_size;
    uint32_t kind;  /* one BP_KIND_* */
    const char *id; /* "cuda0" */
    const char *plugin;
    const char *description;
    const char *same_as; /* the id of a better route to the same hardware, or "" */
    uint64_t memory_total;
    uint64_t memory_free; /* when the runtime was opened */
    bool is_default;
} bp_device_info;

typedef struct bp_plugin_info {
    uint32_t struct_size;
    const char *name;
    const char *path;
    const char *status; /* "active", "no-devices", "crashed", ... */
    const char *reason; /* why it is not active, or "" */
    const char *hint;   /* what the user can do about it, or "" */
} bp_plugin_info;

/* NULL past the last. The results live as long as the runtime. */
const bp_device_info *bp_runtime_device(const bp_runtime *runtime, size_t index);
const bp_plugin_info *bp_runtime_plugin(const bp_runtime *runtime, size_t index);

/* ---- Models ------------------------------------------------------------------------------- */

typedef struct bp_model bp_model;

enum {
    BP_MODEL_NO_MMAP = 1 << 0, /* read the file instead of mapping it */

    /* Since version 3. These make a language model embed or rank. One whose files say that it does
     * needs neither. */
    BP_MODEL_EMBEDDINGS = 1 << 1,
    BP_MODEL_RERANKING = 1 << 2,
};

typedef struct bp_adapter {
    const char *path; /* of a LoRA adapter: a GGUF file or a PEFT folder */
    double scale;     /* unless a request gives another; usually 1 */
} bp_adapter;

typedef struct bp_model_options {
    uint32_t struct_size;
    uint32_t flags;            /* BP_MODEL_* */
    const char *devices;       /* as --device takes them: "cuda0,cuda1", "gpu", "none" */
    const char *chat_template; /* Jinja, in place of the model's own */
    uint32_t context;          /* tokens; by default the model's, cut to what memory allows */
    uint32_t batch;            /* tokens of one step */
    uint32_t threads;
    uint32_t gpu_layers; /* by default, as many as fit */

    /* Since version 2. */
    uint32_t parallel; /* how many calls of bp_generate share a step, by default 8; others wait */

    /* The tokens that all those calls can hold together. By default that is one context, whatever
     * `parallel` is. Calls that find the cache full wait, or are computed again later. */
    uint32_t cache_tokens;

    /* Since version 3. */
    const char
        *projector;    /* a file with the tower for images; by default the model's own, if any */
    bp_array adapters; /* of bp_adapter */
} bp_model_options;

/* `path` is a model file or a Hugging Face folder, in UTF-8. `options` may be NULL. */
bp_status bp_model_load(bp_runtime *runtime, const char *path, const bp_model_options *options,
                        bp_model **model, bp_error *error);
void bp_model_free(bp_model *model);

enum {
    BP_MODEL_KIND_GENERATOR = 0, /* for bp_generate */
    BP_MODEL_KIND_EMBEDDER = 1,  /* for bp_embed */
    BP_MODEL_KIND_RERANKER = 2,  /* for bp_rerank */
};

typedef struct bp_model_info {
    uint32_t struct_size;
    uint32_t context;
    uint32_t vocabulary_size;
    const char *placement; /* one line with the devices and their layers */

    /* Since version 3. */
    uint32_t kind;       /* BP_MODEL_KIND_* */
    uint32_t dimensions; /* of an embedder's vectors; 1 for a reranker, and 0 for a generator */
} bp_model_info;

/* The result lives as long as the model. */
const bp_model_info *bp_model_describe(const bp_model *model);

/* ---- Tokens ------------------------------------------------------------------------------- */

typedef struct bp_prompt_images bp_prompt_images;

/* Only the library makes these. */
typedef struct bp_tokens {
    uint32_t struct_size;
    const int32_t *ids;
    size_t count;
    const char *text; /* that they stand for, with a NUL after it */
    size_t text_size;

    /* Since version 3. The images that some of the ids stand for, or NULL if there are none. */
    const bp_prompt_images *images;
} bp_tokens;

void bp_tokens_free(bp_tokens *tokens);

enum {
    BP_TOKENIZE_NO_BOS = 1 << 0,  /* add none, even if the model wants one */
    BP_TOKENIZE_SPECIAL = 1 << 1, /* "<s>" and the like stand for their control tokens */
};

bp_status bp_tokenize(const bp_model *model, const char *text, size_t text_size, uint32_t flags,
                      bp_tokens **tokens, bp_error *error);

/* Control tokens give no text. */
bp_status bp_detokenize(const bp_model *model, const int32_t *ids, size_t count, bp_tokens **tokens,
                        bp_error *error);

typedef struct bp_message {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
    const char *reasoning; /* what the assistant thought first; may be NULL */
} bp_message;

typedef struct bp_image {
    const void *file; /* the bytes of a PNG, JPEG or WebP file */
    size_t file_size;
    size_t message; /* the index of the message that shows it */
    size_t offset;  /* in bytes, where it stands in that message's content */
} bp_image;

enum {
    BP_CHAT_NO_GENERATION_PROMPT = 1 << 0, /* do not end with the opening of the assistant's turn */
    BP_CHAT_REASONING_ON = 1 << 1,         /* for templates that offer the choice */
    BP_CHAT_REASONING_OFF = 1 << 2,
};

typedef struct bp_chat {
    uint32_t struct_size;
    uint32_t flags;               /* BP_CHAT_* */
    bp_array messages;            /* of bp_message */
    const char *reasoning_effort; /* "low", "medium" or "high", likewise */

    /* Since version 3. */
    bp_array images; /* of bp_image */
} bp_chat;

/* There is one BOS at most, and no text of a message becomes a control token. */
bp_status bp_apply_chat_template(const bp_model *model, const bp_chat *chat, bp_tokens **tokens,
                                 bp_error *error);

/* ---- Generation --------------------------------------------------------------------------- */

/* Valid during the call that receives it. The texts end with a NUL and may be empty: bytes are held
 * back until a character is whole, and while they may be the start of a stop string. */
typedef struct bp_chunk {
    uint32_t struct_size;
    int32_t token; /* -1 in a last chunk that only brings what was held back */
    const char *text;
    size_t text_size;
    const char *reasoning;
    size_t reasoning_size;

    /* Since version 2. Log-probabilities are the model's own, before penalties and temperature. */
    float logprob;             /* of `token` */
    uint32_t top_count;        /* the request's top_logprobs, up to the size of the vocabulary */
    const int32_t *top_tokens; /* [top_count], the most likely first */
    const float *top_logprobs; /* [top_count] */
} bp_chunk;

/* Runs on the thread of bp_generate. Returns false to stop, and is then not called again. A call of
 * bp_generate on the same model from inside it fails. */
typedef bool bp_chunk_fn(void *context, const bp_chunk *chunk);

enum {
    BP_GENERATE_SPLIT_REASONING = 1 << 0, /* keep what a chat model thinks out of the text */
};

/* The language of a request's `grammar`. */
enum {
    BP_GRAMMAR_GBNF = 0,
    BP_GRAMMAR_JSON_SCHEMA = 1,
    BP_GRAMMAR_LARK = 2,
    BP_GRAMMAR_REGEX = 3,
};

typedef struct bp_request {
    uint32_t struct_size;
    uint32_t flags; /* BP_GENERATE_* */

    /* The whole text. What it shares with those of earlier calls is not computed again. */
    const int32_t *prompt;
    size_t prompt_count;

    bp_chunk_fn *on_chunk;
    void *context;

    uint32_t max_tokens; /* by default, until the text or the context ends */
    uint32_t seed;
    float temperature; /* by default, the best token is taken */

    /* Each is off by default. */
    uint32_t top_k;
    float top_p;
    float min_p;
    float presence_penalty;
    float frequency_penalty;
    float repeat_penalty;
    uint32_t repeat_window; /* how many of the last tokens that applies to; by default 64 */

    /* Since version 2. The text ends just before the first of these strings, whose list ends with
     * NULL. The name of a control token stands for that token. */
    const char *const *stop;
    size_t top_logprobs; /* how many of the most likely tokens each chunk lists */

    /* If this is set, the text must follow it. With BP_GENERATE_SPLIT_REASONING it holds from the
     * end of the reasoning on. A model keeps its recent grammars compiled. */
    const char *grammar;
    uint64_t grammar_kind; /* BP_GRAMMAR_* */

    /* Since version 3. Where the prompt has images, this is the member `images` of its bp_tokens,
     * which must be this model's, and live until the call returns. */
    const bp_prompt_images *images;
    const float *adapter_scales; /* one for each adapter of the model, in place of its own */
} bp_request;

enum {
    BP_STOP_END = 0,       /* the model ended the text */
    BP_STOP_LENGTH = 1,    /* at max_tokens */
    BP_STOP_CONTEXT = 2,   /* the context is full */
    BP_STOP_CANCELLED = 3, /* by on_chunk or bp_cancel */
    BP_STOP_STRING = 4,    /* at one of the request's stop strings */
};

/* The caller sets `struct_size`, and the library what it knows of the rest. */
typedef struct bp_outcome {
    uint32_t struct_size;
    uint32_t stop;          /* BP_STOP_* */
    uint32_t cached_tokens; /* of the prompt, which did not have to be computed */
    uint32_t generated_tokens;
} bp_outcome;

/* Returns when the text has stopped. `outcome` may be NULL. */
bp_status bp_generate(bp_model *model, const bp_request *request, bp_outcome *outcome,
                      bp_error *error);

/* Stops each of the model's calls of bp_generate after the step in progress, also within a prompt.
 * Calls of bp_embed and bp_rerank that have texts left then fail. Calls that begin later are not
 * affected. Safe in a signal handler. */
void bp_cancel(bp_model *model);

/* ---- Embeddings and ranking, since version 3 ---------------------------------------------- */

/* A text in UTF-8 or, where `ids` is set, as tokens. Those get no prompt, but they do get the
 * model's first and last token if they lack them. A reranker takes no tokens. */
typedef struct bp_text {
    const char *text;
    size_t text_size;
    const int32_t *ids;
    size_t id_count;
} bp_text;

enum {
    BP_EMBED_TRUNCATE = 1 << 0,  /* cut a text that exceeds the context, instead of failing */
    BP_EMBED_NORMALIZE = 1 << 1, /* scale vectors to length 1, even if the model does not */
    BP_EMBED_LOGITS = 1 << 2,    /* give a reranker's scores as logits, and not from 0 to 1 */
};

typedef struct bp_embed_request {
    uint32_t struct_size;
    uint32_t flags; /* BP_EMBED_* */
    bp_array texts; /* of bp_text */

    /* One of the model's prompts, such as "query". By default it is the model's default, if any. */
    const char *prompt_name;

    const char *query;   /* for bp_rerank, which scores each text against it */
    uint64_t dimensions; /* how many of each vector's first numbers to keep; by default all */
} bp_embed_request;

/* Writes a vector for each text, one after the other. `capacity` counts floats. */
bp_status bp_embed(bp_model *model, const bp_embed_request *request, float *vectors,
                   size_t capacity, bp_error *error);

/* Writes a score for each text, in their order. A higher one means more relevant. */
bp_status bp_rerank(bp_model *model, const bp_embed_request *request, float *scores,
                    size_t capacity, bp_error *error);

#ifdef __cplusplus
}
#endif

#endif
