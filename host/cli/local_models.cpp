// host list and host rm, and how other commands find a model by its name.
#include "local_models.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "commands.hpp"
#include "console.hpp"
#include "embedder_graph.hpp"
#include "json_output.hpp"
#include "log.hpp"
#include "model_spec.hpp"
#include "pull.hpp"
#include "tokenizer.hpp"
#include "words.hpp"

namespace backplane {
namespace {

bool is_there(const std::filesystem::path &path) {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

const char *store_name(hub::Store store) {
    return store == hub::Store::folder ? "folder"
           : store == hub::Store::hub  ? "huggingface"
                                       : "ollama";
}

std::runtime_error unknown_model(const std::string &name,
                                 const std::vector<hub::LocalModel> &models) {
    std::vector<std::string> near;
    for (const hub::LocalModel &model : models) {
        if (lower_case(model.name).find(lower_case(name)) != std::string::npos) {
            near.push_back(model.name);
        }
    }
    return std::runtime_error(
        near.empty()
            ? fmt::format("there is no file or model '{}'; `backplane list` shows the models on "
                          "this machine, and OWNER/REPO names one on Hugging Face",
                          name)
            : fmt::format("there is no model '{}'; did you mean {}?", name,
                          fmt::join(near, " or ")));
}

std::filesystem::path path_to_run(const hub::LocalModel &model) {
    if (!model.problem.empty()) {
        throw std::runtime_error(fmt::format("{}: {}", model.name, model.problem));
    }
    if (!model.notice.empty()) {
        log_warning(fmt::format("{}: {}", model.name, model.notice));
    }
    return model.path;
}

} // namespace

ModelsFolderFlag::ModelsFolderFlag(CommandLine &line, CommonOptions &common) {
    line.add({"--models-dir", "DIR", "A folder of models (default: the setting models_dir)",
              [this, &common](const std::string &folder) {
                  if (std::error_code ignored; !std::filesystem::is_directory(folder, ignored)) {
                      throw UsageError("there is no folder " + folder);
                  }
                  common.assignments.push_back("models_dir=" + folder);
                  is_given = true;
              }});
}

std::vector<hub::LocalModel> list_local_models(const Settings &settings) {
    return hub::list_local_models(settings.text("models_dir"));
}

std::filesystem::path locate_local_model(const std::string &name, const Settings &settings) {
    if (is_there(name)) {
        return name;
    }
    const std::vector<hub::LocalModel> models = list_local_models(settings);
    const hub::LocalModel *model = hub::find_local_model(models, name);
    return model ? path_to_run(*model) : std::filesystem::path(name);
}

// A model in the Hugging Face cache goes through the download too, which checks and mends it.
std::filesystem::path locate_model(const std::string &name, const Settings &settings) {
    if (is_there(name)) {
        return name;
    }
    const std::vector<hub::LocalModel> models = list_local_models(settings);
    if (const hub::LocalModel *model = hub::find_local_model(models, name)) {
        const bool is_gguf = model->store == hub::Store::hub && model->path.extension() == ".gguf";
        return is_gguf ? fetch_model(model->name) : path_to_run(*model);
    }
    if (hub::ModelSpec::is_url(name)) {
        return fetch_model(name);
    }
    const std::string repository = name.substr(0, name.find(':'));
    const auto slashes = std::ranges::count(repository, '/');
    if (repository.ends_with(".gguf") || slashes > 1 || name.find_first_of("./~") == 0 ||
        name.find('\\') != std::string::npos) {
        return name; // Loading says that the file is missing.
    }
    if (slashes == 0) {
        throw unknown_model(name, models);
    }
    return fetch_model(name);
}

std::filesystem::path find_projector(const std::filesystem::path &model, const Settings &settings) {
    const bool may_be_stored =
        model.filename().string().starts_with("sha256") ||
        (model.extension() == ".gguf" && model.string().find("snapshots") != std::string::npos);
    if (may_be_stored) {
        for (const hub::LocalModel &stored : list_local_models(settings)) {
            if (stored.path == model) {
                return stored.projector;
            }
        }
    }
    return {};
}

Examination examine(const hub::LocalModel &model) {
    Examination result;
    try {
        const Model opened = load_model(model.path);
        result.facts = facts_of(opened);
        const Tokenizer tokenizer(opened.metadata);
        if (result.facts.embeds) {
            build_embedder_graph(opened, {}, 0);
        } else {
            build_model_graph(opened, 1);
        }
        result.problem = model.problem;
    } catch (const std::exception &error) {
        result.problem = error.what();
        const std::string own = model.path.string() + ": ";
        if (const size_t at = result.problem.find(own); at != std::string::npos) {
            result.problem.erase(0, at + own.size());
        }
    }
    return result;
}

std::string size_text(uint64_t bytes) {
    const double mebibytes = static_cast<double>(bytes) / (1 << 20);
    return mebibytes < 1000 ? fmt::format("{:.{}f} MiB", mebibytes, mebibytes < 10 ? 1 : 0)
                            : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

void print_columns(const std::vector<std::vector<std::string>> &rows) {
    std::vector<size_t> widths(rows.front().size());
    for (const auto &row : rows) {
        for (size_t column = 0; column + 1 < row.size(); ++column) {
            widths[column] = std::max(widths[column], row[column].size() + 2);
        }
    }
    for (const auto &row : rows) {
        std::string text;
        for (size_t column = 0; column < row.size(); ++column) {
            text += fmt::format("{:<{}}", row[column], widths[column]);
        }
        write_text(stdout, text + '\n');
    }
}

void list_command(CommandLine &line) {
    CommonOptions common(line);
    ModelsFolderFlag folder(line, common);
    line.parse();

    Json models = Json::array();
    std::vector<std::vector<std::string>> rows = {{"NAME", "SIZE", "TYPE", "STORE", "RUNS"}};
    for (const hub::LocalModel &model : list_local_models(common.settings)) {
        const auto [facts, problem] = examine(model);
        models.push_back({{"name", model.name},
                          {"path", model.path.string()},
                          {"store", store_name(model.store)},
                          {"bytes", model.bytes},
                          {"architecture", facts.family},
                          {"type", facts.quantization},
                          {"runs", problem.empty()},
                          {"reason", problem}});
        // A message goes on with its fix, or with a list of what is known.
        const std::string cause =
            problem.substr(0, std::min(problem.find("; "), problem.find(", and")));
        rows.push_back({model.name, size_text(model.bytes), facts.family + ' ' + facts.quantization,
                        store_name(model.store),
                        problem.empty() ? "yes" : "no: " + (is_verbose() ? problem : cause)});
    }
    if (common.json) {
        print_json({{"models", models}});
    } else if (models.empty()) {
        log_info("there is no model on this machine yet; get one with `backplane pull OWNER/REPO`, "
                 "or name a folder with --models-dir");
    } else {
        print_columns(rows);
    }
}

void rm_command(CommandLine &line) {
    CommonOptions common(line);
    ModelsFolderFlag folder(line, common);
    std::string name;
    line.positional("MODEL", name, "A name that `list` shows");
    line.parse();

    const std::vector<hub::LocalModel> models = list_local_models(common.settings);
    const hub::LocalModel *model = hub::find_local_model(models, name);
    if (!model) {
        throw unknown_model(name, models);
    }
    const uint64_t freed = hub::remove_local_model(*model, models);
    if (common.json) {
        print_json({{"name", model->name}, {"freed_bytes", freed}});
    } else {
        write_text(stdout,
                   fmt::format("deleted {}, which freed {}\n", model->name, size_text(freed)));
    }
}

} // namespace backplane
