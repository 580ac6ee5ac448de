#include "driver.hpp"

#include <algorithm>
#include <filesystem>

#include "backplane/cuda_driver.h"

// Called from another macro, it gets the name after cuda.h has added the version.
#define BP_TEXT(name) #name

namespace backplane::cuda {
namespace {

struct Attempt {
    int outcome;
    int source;
    int version;
    std::string path;
    std::string real_path;
    Diagnosis diagnosis; // unless it is ready
};

struct Search {
    std::string setting; // cuda.driver
    int toolkit_version;
    std::vector<Attempt> attempts;
};

std::string real_path_of(const std::string &path) {
    std::error_code error;
    const std::filesystem::path real = std::filesystem::canonical(path, error);
    return error || path.find('/') == std::string::npos ? path : real.string();
}

Diagnosis diagnose_init(const Search &search, const std::string &library,
                        const bp_cuda_attempt &tried) {
    Diagnosis diagnosis = diagnose(tried.result);
    const bool is_mismatch = tried.result == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH ||
                             tried.result == CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE;
    if (is_mismatch && tried.source == BP_CUDA_COMPAT) {
        const bool is_for_age =
            std::ranges::count(search.attempts, BP_CUDA_TOO_OLD, &Attempt::outcome) > 0;
        diagnosis.hint = search.setting == "compat" ? "set cuda.driver to `auto`"
                         : is_for_age
                             ? "update the NVIDIA driver"
                             : "this compat library hides the system's driver: take its directory "
                               "off the library path, or set cuda.driver to the system's library";
    }
    return {library + " does not start: " + diagnosis.reason, diagnosis.hint};
}

void note_attempt(void *context, const bp_cuda_attempt *tried) {
    Search &search = *static_cast<Search *>(context);
    Attempt attempt{tried->outcome, tried->source, tried->version, tried->path,
                    real_path_of(tried->path)};
    const std::string library = attempt.path == attempt.real_path
                                    ? attempt.path
                                    : attempt.path + " (a link to " + attempt.real_path + ")";
    if (tried->outcome == BP_CUDA_INIT_FAILED) {
        attempt.diagnosis = diagnose_init(search, library, *tried);
    } else if (tried->outcome == BP_CUDA_TOO_OLD) {
        attempt.diagnosis = diagnose_old_driver(library, tried->version, search.toolkit_version);
    } else if (tried->outcome != BP_CUDA_READY) {
        attempt.diagnosis = {library + " cannot be loaded: " + tried->problem,
                             "install the NVIDIA driver again, or set cuda.driver to its library"};
    }
    search.attempts.push_back(std::move(attempt));
}

std::vector<Diagnosis> failures_of(const Search &search) {
    std::vector<Diagnosis> failures;
    for (const Attempt &attempt : search.attempts) {
        if (attempt.outcome != BP_CUDA_ABSENT && attempt.outcome != BP_CUDA_READY) {
            failures.push_back(attempt.diagnosis);
        }
    }
    return failures;
}

[[noreturn]] void give_up(const Search &search) {
    if (const std::vector<Diagnosis> failures = failures_of(search); !failures.empty()) {
        throw Unavailable(combine(failures));
    }
    if (search.setting == "auto" || search.setting == "system") {
        throw NoDriver({"there is no driver for NVIDIA cards: the system has no " BP_CUDA_LIBRARY,
                        "if the machine has such a card, install NVIDIA's driver; the CUDA Toolkit "
                        "is not needed"});
    }
    if (BP_CUDA_HAS_COMPAT && search.setting == "compat") {
        throw Unavailable({"cuda.driver is `compat`, but no forward-compatibility package is found",
                           "install NVIDIA's cuda-compat, name its directory in cuda.compat_path, "
                           "or set cuda.driver to `auto`"});
    }
    throw Unavailable(
        {search.attempts.empty() ? "the setting cuda.driver is '" + search.setting + "'"
                                 : "there is no driver at " + search.attempts.front().path +
                                       ", which cuda.driver names",
         BP_CUDA_HAS_COMPAT ? "set it to `auto`, `system`, `compat` or the path of " BP_CUDA_LIBRARY
                            : "set it to `auto` or the path of " BP_CUDA_LIBRARY});
}

std::string explain_choice(const Search &search) {
    const int source = search.attempts.back().source;
    if (source == BP_CUDA_NAMED) {
        return "named by cuda.driver";
    }
    const std::string choice = source == BP_CUDA_SYSTEM ? "system" : "compat";
    if (search.setting != "auto") {
        return choice + ", as cuda.driver asks";
    }
    if (source == BP_CUDA_SYSTEM) {
        return choice + ", which `auto` prefers";
    }
    const auto old = std::ranges::find(search.attempts, BP_CUDA_TOO_OLD, &Attempt::outcome);
    return old == search.attempts.end()
               ? choice + ", since it is on the library path and no other starts"
               : choice + ", since the system's supports only CUDA " + version_text(old->version);
}

Driver resolve_functions(void *library, const std::string &path) {
    Driver driver{.path = path};
    const auto resolve = [&]<class Function>(Function &function, const char *name) {
        function = reinterpret_cast<Function>(bp_cuda_symbol(library, name));
        if (!function) {
            throw Unavailable({path + " lacks the function " + name, "update the NVIDIA driver"});
        }
    };

#define BP_RESOLVE(name) resolve(driver.name, BP_TEXT(name));
    BP_CUDA_FUNCTIONS(BP_RESOLVE)
#undef BP_RESOLVE
    resolve(driver.elapsed_milliseconds, "cuEventElapsedTime");
    check(driver.cuDriverGetVersion(&driver.version), "read the driver's version");
    return driver;
}

} // namespace

Driver open_driver(const bp_host &host, int toolkit_version) {
    const char *setting = host.setting(&host, "cuda.driver");
    Search search{setting && *setting ? setting : "auto", toolkit_version};

    // Any driver of the toolkit's major version runs its machine code.
    void *library =
        bp_cuda_open_driver(&host, toolkit_version / 1000 * 1000, note_attempt, &search);
    if (!library) {
        give_up(search);
    }
    for (const Diagnosis &failure : failures_of(search)) {
        host.log(&host, BP_LOG_INFO, failure.reason.c_str());
    }
    Driver driver = resolve_functions(library, search.attempts.back().real_path);
    driver.choice = explain_choice(search);
    host.log(&host, BP_LOG_INFO, ("the driver is " + driver.path + ": " + driver.choice).c_str());
    return driver;
}

DriverError::DriverError(CUresult result, const char *action)
    : Failure(result == CUDA_ERROR_OUT_OF_MEMORY ? BP_OUT_OF_MEMORY : BP_FAILED,
              std::string("cannot ") + action + ": " + diagnose(result).text()),
      result_(result) {}

void check(CUresult result, const char *action) {
    if (result != CUDA_SUCCESS) {
        throw DriverError(result, action);
    }
}

} // namespace backplane::cuda
