// Loading a model.
#include "boundary.hpp"
#include "handles.hpp"
#include "log.hpp"

using namespace backplane;
using namespace backplane::api;

namespace {

EngineOptions engine_options(const bp_model_options &given, const Settings &settings) {
    EngineOptions options{.context = given.context,
                          .batch = given.batch,
                          .candidates = BP_MAX_TOP_K,
                          .threads = given.threads,
                          .shares_cache = true};
    if (given.gpu_layers != 0) {
        options.gpu_layers = given.gpu_layers;
    }
    return with_settings(options, settings);
}

} // namespace

bp_model::bp_model(const bp_runtime &runtime, const char *path, const bp_model_options &options)
    : registry(runtime.registry),
      model(load_model(path, {.map = (options.flags & BP_MODEL_NO_MMAP) == 0})),
      tokenizer(model.metadata), engine(model, choose_devices(*registry, or_empty(options.devices)),
                                        engine_options(options, runtime.settings)),
      scheduler(engine, [this](int32_t token) { return tokenizer.ends_generation(token); }),
      placement(engine.summary()), info{.struct_size = sizeof(bp_model_info),
                                        .context = engine.context(),
                                        .vocabulary_size = engine.vocabulary_size(),
                                        .placement = placement.c_str()} {
    log_info(model.summary());
    log_info(placement);
    try {
        chat_template = options.chat_template ? ChatTemplate(options.chat_template, tokenizer)
                                              : ChatTemplate(model.metadata, tokenizer);
    } catch (const std::runtime_error &error) {
        why_no_template = error.what(); // the model can still continue a text
    }
}

bp_status bp_model_load(bp_runtime *runtime, const char *path, const bp_model_options *options,
                        bp_model **model, bp_error *error) {
    return guarded(error, [&] {
        bp_model *&result = cleared(model);
        const bp_model_options given = read_struct(options, "bp_model_options");
        check_flags(given.flags, BP_MODEL_NO_MMAP);
        result = new bp_model(required(runtime, "the runtime"), &required(path, "the path"), given);
    });
}

void bp_model_free(bp_model *model) {
    delete model;
}

const bp_model_info *bp_model_describe(const bp_model *model) {
    return model ? &model->info : nullptr;
}
