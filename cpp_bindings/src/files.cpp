#include "files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "text.hpp"

namespace rfmatch {
namespace {

[[noreturn]] void throw_errno() { throw std::system_error(errno, std::generic_category()); }

}  // namespace

std::string read_file(const std::filesystem::path& path) {
    std::string content(std::filesystem::file_size(path), '\0');
    if (!std::ifstream(path, std::ios::binary).read(content.data(), content.size())) throw_errno();
    return content;
}

AtomicFile::AtomicFile(const std::filesystem::path& path)
    : path_(std::filesystem::weakly_canonical(path)),
      temporary_path_(path_.parent_path() / join_text(".rfmatch-", std::random_device()(), ".tmp")),
      descriptor_(open(temporary_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) throw_errno();
}

AtomicFile::~AtomicFile() {
    close(descriptor_);
    unlink(temporary_path_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
    while (!bytes.empty()) {
        const ssize_t written_count = ::write(descriptor_, bytes.data(), bytes.size());
        if (written_count < 0 && errno != EINTR) throw_errno();
        if (written_count > 0) bytes.remove_prefix(written_count);
    }
}

void AtomicFile::commit() {
    if (fsync(descriptor_) != 0) throw_errno();
    std::filesystem::rename(temporary_path_, path_);
}

}  // namespace rfmatch
