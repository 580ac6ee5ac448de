#include "addition_flags.hpp"

#include "additions.hpp"
#include "draft_heads.hpp"
#include "local_models.hpp"
#include "pull.hpp"
#include "towers/attach.hpp"
#include "words.hpp"

namespace backplane {

AdditionFlags::AdditionFlags(CommandLine &line, const CommonOptions &common)
    : common_(common), serves_(line.command() == "serve"),
      takes_images_(serves_ || line.command() == "chat") {
    if (line.command() != "tokenize") {
        line.add({"--lora", "PATH", "A LoRA adapter: a GGUF file or a PEFT folder",
                  [this](const std::string &list) { add_adapters(list, false); }});
        line.add({"--lora-scaled", "PATH:SCALE", "The same, with a scale other than 1",
                  [this](const std::string &list) { add_adapters(list, true); }});
    }
    if (takes_images_) {
        line.option("-mm,--mmproj", "FILE", projector_,
                    "The projector for images (default: the model's own)");
        line.add({"--no-mmproj", "", "Run as text, and download no projector",
                  [this](const std::string &) { takes_images_ = false; }});
        line.add({"--image-max-tokens", "N", "Scale images down to so many tokens (Qwen, Gemma 4)",
                  [this](const std::string &text) {
                      max_image_tokens_ =
                          text == "-1" ? 0 : CommandLine::parse_value<uint32_t>(text);
                  }});
    }
    // The ranks of a cluster pass no rows but their own, so they take no tower unasked.
    line.when_parsed([this, &line] {
        takes_images_ = takes_images_ && !(line.has("--cluster") && projector_.empty());
        fetch_projectors(takes_images_ && projector_.empty());
    });
}

// A name that exists is taken whole, even if it holds a comma.
void AdditionFlags::add_adapters(const std::string &list, bool have_scales) {
    std::error_code ignored;
    const bool is_one =
        std::filesystem::exists(have_scales ? list.substr(0, list.rfind(':')) : list, ignored);
    for (const std::string &entry : is_one ? std::vector{list} : split_list(list, ',')) {
        const size_t colon = have_scales ? entry.rfind(':') : entry.size();
        if (colon == std::string::npos) {
            throw UsageError("'" + entry + "' has no scale; write it as PATH:0.5");
        }
        adapters_.emplace_back(
            entry.substr(0, colon),
            have_scales ? CommandLine::parse_value<float>(entry.substr(colon + 1)) : 1.0f);
    }
}

// Nobody asked for the projector that came with the model, so one that fails only gets a notice.
void AdditionFlags::attach_own_tower(Model &model, const LoadOptions &options) const {
    try {
        attach_tower(model, find_projector(model.path, common_.settings), options,
                     max_image_tokens_);
    } catch (const std::runtime_error &error) {
        model.notices.push_back(std::string("it runs as text (") + error.what() + ")");
    }
}

void AdditionFlags::apply(Model &model, bool is_named, const LoadOptions &options) const {
    if (takes_images_ && is_named && !projector_.empty()) {
        attach_tower(model, projector_, options, max_image_tokens_);
    } else if (takes_images_) {
        attach_own_tower(model, options);
    }
    attach_draft_head(model, options);
    if (is_named) {
        for (const auto &[path, scale] : adapters_) {
            attach_adapter(model, path, scale);
        }
        model.switches_adapters = serves_;
    }
}

} // namespace backplane
