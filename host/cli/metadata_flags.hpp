// The options that change what a model's file says of it: any key, and those of RoPE by name.
#pragma once

#include "command_line.hpp"
#include "metadata.hpp"

namespace backplane {

class MetadataFlags {
public:
    explicit MetadataFlags(CommandLine &line);
    MetadataFlags(const MetadataFlags &) = delete;
    MetadataFlags &operator=(const MetadataFlags &) = delete;

    void apply(Metadata &metadata) const;

private:
    std::vector<Metadata::Entry> overrides_;
    std::vector<Metadata::Entry> rope_; // whose keys follow "ARCHITECTURE.rope."
};

} // namespace backplane
