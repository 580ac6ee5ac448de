#include "driver.hpp"

#include <filesystem>

#include "backplane/cuda_driver.h"

// Called from another macro, it gets the name after cuda.h has added the version.
#define BP_TEXT(name) #name

namespace backplane::cuda {
namespace {

struct Attempt {
    int outcome;
    std::string path;
    std::string real_path;
    Diagnosis diagnosis; // unless it is ready
};

std::string real_path_of(const std::string &path) {
    std::error_code error;
    const std::filesystem::path real = std::filesystem::canonical(path, error);
    return error || path.find('/') == std::string::npos ? path : real.string();
}

// Containers put the toolkit's compat/ directory first on the library path.
Diagnosis diagnose_init(const std::string &library, int result) {
    Diagnosis diagnosis = diagnose(result);
    const bool is_mismatch = result == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH ||
                             result == CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE;
    if (is_mismatch && library.find("/compat/") != std::string::npos) {
        diagnosis.hint = "this compat library hides the system's driver: take its directory off "
                         "the library path, or set cuda.driver to the system's own library";
    }
    return {library + " does not start: " + diagnosis.reason, diagnosis.hint};
}

Attempt judge(const bp_cuda_attempt &tried) {
    Attempt attempt{tried.outcome, tried.path, real_path_of(tried.path)};
    const std::string library = attempt.path == attempt.real_path
                                    ? attempt.path
                                    : attempt.path + " (a link to " + attempt.real_path + ")";
    if (tried.outcome == BP_CUDA_INIT_FAILED) {
        attempt.diagnosis = diagnose_init(library, tried.result);
    } else if (tried.outcome != BP_CUDA_READY) {
        attempt.diagnosis = {library + " cannot be loaded: " + tried.problem,
                             "install the NVIDIA driver again, or set cuda.driver to its library"};
    }
    return attempt;
}

// Two candidates may be one file, which is reported once.
void note_attempt(void *context, const bp_cuda_attempt *tried) {
    auto &attempts = *static_cast<std::vector<Attempt> *>(context);
    Attempt attempt = judge(*tried);
    std::erase_if(attempts, [&](const Attempt &old) { return old.real_path == attempt.real_path; });
    attempts.push_back(std::move(attempt));
}

[[noreturn]] void give_up(const std::vector<Attempt> &attempts) {
    std::vector<Diagnosis> failures;
    std::string absent;
    for (const Attempt &attempt : attempts) {
        if (attempt.outcome == BP_CUDA_ABSENT) {
            absent += (absent.empty() ? "" : " or ") + attempt.path;
        } else {
            failures.push_back(attempt.diagnosis);
        }
    }
    if (!failures.empty()) {
        throw Unavailable(combine(failures));
    }
    if (attempts.front().path != BP_CUDA_LIBRARY) {
        throw Unavailable({"there is no driver at " + absent + ", which cuda.driver names",
                           "set it to the path of " BP_CUDA_LIBRARY ", or to `auto`"});
    }
    throw NoDriver({"there is no driver for NVIDIA cards: found no " + absent,
                    "if the machine has such a card, install NVIDIA's driver; the CUDA Toolkit is "
                    "not needed"});
}

Driver resolve_functions(void *library, const std::string &path) {
    Driver driver{.path = path};
    const auto resolve = [&]<class Function>(Function &function, const char *name) {
        function = reinterpret_cast<Function>(dlsym(library, name));
        if (!function) {
            throw Unavailable({path + " lacks the function " + name, "update the NVIDIA driver"});
        }
    };

    // The version comes first, since it explains why a function is missing.
    resolve(driver.cuDriverGetVersion, "cuDriverGetVersion");
    check(driver.cuDriverGetVersion(&driver.version), "read the driver's version");
    require_driver_version(path, driver.version, CUDA_VERSION);

#define BP_RESOLVE(name) resolve(driver.name, BP_TEXT(name));
    BP_CUDA_FUNCTIONS(BP_RESOLVE)
#undef BP_RESOLVE
    resolve(driver.elapsed_milliseconds, "cuEventElapsedTime");
    return driver;
}

} // namespace

Driver open_driver(const bp_host &host) {
    std::vector<Attempt> attempts;
    void *library = bp_cuda_open_driver(&host, note_attempt, &attempts);
    if (!library) {
        give_up(attempts);
    }
    for (const Attempt &attempt : attempts) {
        const std::string message = attempt.outcome == BP_CUDA_READY
                                        ? "the driver is " + attempt.real_path
                                        : attempt.diagnosis.reason;
        host.log(&host, BP_LOG_INFO, message.c_str());
    }
    return resolve_functions(library, attempts.back().real_path);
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
