// What the driver's error codes mean, and what the user can do about them. The words are our own,
// since the toolkit's stub and a driver that has failed give none.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace backplane::cuda {

struct Diagnosis {
    std::string reason;
    std::string hint;

    std::string text() const { return reason + "; " + hint; }
};

// All the reasons, and each hint once.
Diagnosis combine(const std::vector<Diagnosis> &diagnoses);

// Why there is no usable driver or card.
class Unavailable : public std::runtime_error {
public:
    explicit Unavailable(const Diagnosis &diagnosis)
        : std::runtime_error(diagnosis.reason), hint_(diagnosis.hint) {}

    Diagnosis diagnosis() const { return {what(), hint_}; }

private:
    std::string hint_;
};

// The machine has no driver at all, and so most likely no card: nothing to warn of.
class NoDriver : public Unavailable {
public:
    using Unavailable::Unavailable;
};

// `result` is a CUresult.
Diagnosis diagnose(int result);

// Versions are those of CUDA, as 1000 * major + 10 * minor. This gives "12.8".
std::string version_text(int version);

// For a driver of an earlier major version than the toolkit's.
Diagnosis diagnose_old_driver(const std::string &library, int driver_version, int toolkit_version);

// A toolkit's PTX needs a driver of at least its own minor version too.
Diagnosis diagnose_new_ptx(int driver_version, int toolkit_version);

} // namespace backplane::cuda
