// Whole-file input and atomic output. Both throw std::system_error.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace rfmatch {

std::string read_file(const std::filesystem::path& path);

// Writes to a temporary file beside `path`, which replaces `path` in `commit`, and is otherwise removed.
class AtomicFile {
public:
    explicit AtomicFile(const std::filesystem::path& path);
    AtomicFile(const AtomicFile&) = delete;
    AtomicFile& operator=(const AtomicFile&) = delete;
    ~AtomicFile();

    void write(std::string_view bytes);
    void commit();

private:
    std::filesystem::path path_;
    std::filesystem::path temporary_path_;
    int descriptor_;
};

}  // namespace rfmatch
