// Loading a model.
#include "additions.hpp"
#include "boundary.hpp"
#include "draft_heads.hpp"
#include "handles.hpp"
#include "log.hpp"
#include "towers/attach.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

constexpr uint32_t default_parallel = 8;

EngineOptions engine_options(const bp_model_options &given, const Settings &settings) {
    const uint32_t parallel = given.parallel != 0 ? given.parallel : default_parallel;
    EngineOptions options{.context = given.context,
                          .batch = given.batch,
                          .sequences =
                              given.batch != 0 ? std::min(parallel, given.batch) : parallel,
                          .candidates = BP_MAX_TOP_K,
                          .threads = given.threads,
                          .shares_cache = true,
                          .cache_tokens = given.cache_tokens,
                          .sizes_cache_for_one = true};
    if (given.gpu_layers != 0) {
        options.gpu_layers = given.gpu_layers;
    }
    return with_settings(options, settings);
}

Model read_model(const char *path, const bp_model_options &given) {
    const LoadOptions options{.map = (given.flags & BP_MODEL_NO_MMAP) == 0};
    Model model = load_model(path, options);
    attach_tower(model, or_empty(given.projector), options);
    attach_draft_head(model, options);
    for (const bp_adapter &adapter : read_array<bp_adapter>(given.adapters, "bp_adapter")) {
        attach_adapter(model, &required(adapter.path, "the path of an adapter"),
                       static_cast<float>(adapter.scale));
    }
    model.switches_adapters = true;
    return model;
}

} // namespace

bp_model::bp_model(const bp_runtime &runtime, const char *path, const bp_model_options &options)
    : registry(runtime.registry),
      opened(read_model(path, options), options.chat_template
                                            ? std::optional<std::string>(options.chat_template)
                                            : std::nullopt),
      info{.struct_size = sizeof(bp_model_info)} {
    const std::vector<Device> devices = choose_devices(*registry, or_empty(options.devices));
    const EngineOptions chosen = engine_options(options, runtime.settings);
    const bool ranks = (options.flags & BP_MODEL_RERANKING) != 0;
    if (ranks || (options.flags & BP_MODEL_EMBEDDINGS) != 0 || is_embedder(opened.model())) {
        embedder.emplace(opened, devices, chosen,
                         ranks ? std::optional(Pooling::rank) : std::nullopt);
        placement = embedder->summary();
        info.context = embedder->context();
        info.vocabulary_size = static_cast<uint32_t>(opened.tokenizer().size());
        info.kind = embedder->is_reranker() ? BP_MODEL_KIND_RERANKER : BP_MODEL_KIND_EMBEDDER;
        info.dimensions = static_cast<uint32_t>(embedder->dimensions());
    } else {
        engine.emplace(opened.model(), devices, chosen);
        loaded.emplace(opened, *engine);
        placement = engine->summary();
        info.context = engine->context();
        info.vocabulary_size = engine->vocabulary_size();
    }
    info.placement = placement.c_str();
    log_info(opened.model().summary());
    log_info(placement);
}

LoadedModel &bp_model::generator() {
    if (!loaded) {
        throw std::invalid_argument("the model embeds or ranks texts, and does not continue them; "
                                    "call bp_embed or bp_rerank, or load another model");
    }
    return *loaded;
}

bp_status bp_model_load(bp_runtime *runtime, const char *path, const bp_model_options *options,
                        bp_model **model, bp_error *error) {
    return guarded(error, [&] {
        bp_model *&result = cleared(model);
        const bp_model_options given =
            read_struct(options, "bp_model_options", offsetof(bp_model_options, parallel));
        check_flags(given.flags, BP_MODEL_NO_MMAP | BP_MODEL_EMBEDDINGS | BP_MODEL_RERANKING);
        result = new bp_model(required(runtime, "the runtime"), &required(path, "the path"), given);
    });
}

void bp_model_free(bp_model *model) {
    delete model;
}

const bp_model_info *bp_model_describe(const bp_model *model) {
    return model ? &model->info : nullptr;
}
