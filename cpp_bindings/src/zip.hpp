// The ZIP container of .npz files: stored or deflated members, with ZIP64 sizes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "files.hpp"

namespace rfmatch {

// Returns the content of each member of `archive` by name, as a view of `archive` or, if it is compressed, of a new
// element of `storage`. Throws FormatError if the archive is corrupt.
std::map<std::string, std::string_view> unpack_zip(std::string_view archive, std::list<std::string>& storage);

// Atomically writes an archive of uncompressed members. Throws std::system_error.
class ZipWriter {
public:
    explicit ZipWriter(const std::filesystem::path& path) : file_(path) {}

    // Adds a member whose content is the concatenation of `chunks`.
    void add_member(const std::string& name, const std::vector<std::string_view>& chunks);
    void commit();

private:
    AtomicFile file_;
    std::string central_directory_;
    std::uint64_t offset_ = 0;
    std::uint64_t member_count_ = 0;
};

}  // namespace rfmatch
