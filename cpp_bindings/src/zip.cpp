// Field offsets follow PKWARE's APPNOTE.TXT, section 4.3.
#include "zip.hpp"

#define ZLIB_CONST
#include <zlib.h>

#include "bytes.hpp"

namespace rfmatch {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

constexpr std::string_view LOCAL_HEADER_SIGNATURE = "PK\3\4";
constexpr std::string_view CENTRAL_HEADER_SIGNATURE = "PK\1\2";
constexpr std::string_view END_RECORD_SIGNATURE = "PK\5\6";
constexpr std::string_view ZIP64_END_RECORD_SIGNATURE = "PK\6\6";
constexpr std::string_view ZIP64_LOCATOR_SIGNATURE = "PK\6\7";
constexpr uint64_t LOCAL_HEADER_BYTES = 30;
constexpr uint64_t CENTRAL_HEADER_BYTES = 46;
constexpr uint64_t ZIP64_LOCATOR_BYTES = 20;
constexpr uint32_t ZIP64_PLACEHOLDER = 0xFFFFFFFF;  // the value is in the ZIP64 extra field
constexpr uint16_t ZIP64_EXTRA_ID = 1;
constexpr uint16_t ZIP64_VERSION = 45;
constexpr uint16_t METHOD_STORED = 0;
constexpr uint16_t DOS_EPOCH_DATE = 0x21;
constexpr uint64_t MAX_DEFLATE_RATIO = 1032;

uint32_t update_crc(uint32_t crc, std::string_view bytes) {
    return bytes.empty() ? crc : crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::string inflate_member(std::string_view compressed, uint64_t size) {
    if (size > MAX_DEFLATE_RATIO * compressed.size() || size > UINT32_MAX) throw FormatError("a member is too large");
    std::string content(size, '\0');
    z_stream stream{};
    stream.next_in = reinterpret_cast<const Bytef*>(compressed.data());
    stream.avail_in = compressed.size();
    stream.next_out = reinterpret_cast<Bytef*>(content.data());
    stream.avail_out = size;
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
    inflate(&stream, Z_FINISH);  // the CRC reveals a failure
    inflateEnd(&stream);
    return content;
}

std::string_view find_zip64_field(std::string_view extra) {
    while (!extra.empty()) {
        const auto field = slice_bytes(extra, 4, read_value<uint16_t>(extra, 2));
        if (read_value<uint16_t>(extra, 0) == ZIP64_EXTRA_ID) return field;
        extra.remove_prefix(4 + field.size());
    }
    return {};
}

// Returns the content of the member with the central directory `header` and its `extra` fields.
std::string_view read_member(std::string_view archive, std::string_view header, std::string_view extra,
                             std::list<std::string>& storage) {
    auto zip64_field = find_zip64_field(extra);
    const auto read_size = [&](uint64_t offset) {
        uint64_t value = read_value<uint32_t>(header, offset);
        if (value == ZIP64_PLACEHOLDER) {
            value = read_value<uint64_t>(zip64_field, 0);
            zip64_field.remove_prefix(sizeof(value));
        }
        return value;
    };
    const uint64_t size = read_size(24);
    const uint64_t compressed_size = read_size(20);
    const uint64_t header_offset = read_size(42);
    const auto local_header = slice_bytes(archive, header_offset, LOCAL_HEADER_BYTES);
    const uint64_t variable_size = read_value<uint16_t>(local_header, 26) + read_value<uint16_t>(local_header, 28);
    auto content = slice_bytes(archive, header_offset + LOCAL_HEADER_BYTES + variable_size, compressed_size);
    if (read_value<uint16_t>(header, 10) != METHOD_STORED)
        content = storage.emplace_back(inflate_member(content, size));
    if (update_crc(0, content) != read_value<uint32_t>(header, 16)) throw FormatError("a CRC-32 does not match");
    return content;
}

uint64_t find_central_directory(std::string_view archive) {
    const std::size_t end_offset = archive.rfind(END_RECORD_SIGNATURE);
    if (end_offset == archive.npos) throw FormatError("it is not a complete ZIP archive");
    const uint64_t offset = read_value<uint32_t>(archive, end_offset + 16);
    if (offset != ZIP64_PLACEHOLDER) return offset;
    const auto locator = slice_bytes(archive, end_offset - ZIP64_LOCATOR_BYTES, ZIP64_LOCATOR_BYTES);
    return read_value<uint64_t>(archive, read_value<uint64_t>(locator, 8) + 48);
}

}  // namespace

std::map<std::string, std::string_view> unpack_zip(std::string_view archive, std::list<std::string>& storage) {
    std::map<std::string, std::string_view> members;
    uint64_t offset = find_central_directory(archive);
    while (slice_bytes(archive, offset, CENTRAL_HEADER_SIGNATURE.size()) == CENTRAL_HEADER_SIGNATURE) {
        const auto header = slice_bytes(archive, offset, CENTRAL_HEADER_BYTES);
        const auto name = slice_bytes(archive, offset + header.size(), read_value<uint16_t>(header, 28));
        const auto extra = slice_bytes(archive, offset + header.size() + name.size(), read_value<uint16_t>(header, 30));
        members.emplace(name, read_member(archive, header, extra, storage));
        offset += header.size() + name.size() + extra.size() + read_value<uint16_t>(header, 32);
    }
    return members;
}

void ZipWriter::add_member(const std::string& name, const std::vector<std::string_view>& chunks) {
    uint64_t size = 0;
    uint32_t crc = 0;
    for (const auto chunk : chunks) {
        size += chunk.size();
        crc = update_crc(crc, chunk);
    }
    const uint16_t zero = 0;
    // The version needed, flags, method, time, date, CRC, compressed size, size and name length of both headers.
    const auto shared_fields = pack_values(ZIP64_VERSION, zero, METHOD_STORED, zero, DOS_EPOCH_DATE, crc,
                                           ZIP64_PLACEHOLDER, ZIP64_PLACEHOLDER, static_cast<uint16_t>(name.size()));
    const auto local_extra = pack_values(ZIP64_EXTRA_ID, uint16_t{16}, size, size);
    const auto local_header = std::string(LOCAL_HEADER_SIGNATURE) + shared_fields +
                              pack_values(static_cast<uint16_t>(local_extra.size())) + name + local_extra;
    file_.write(local_header);
    for (const auto chunk : chunks) file_.write(chunk);

    const auto central_extra = pack_values(ZIP64_EXTRA_ID, uint16_t{24}, size, size, offset_);
    // The extra length, comment length, disk, internal and external attributes, and offset of the local header.
    const auto central_fields =
        pack_values(static_cast<uint16_t>(central_extra.size()), zero, zero, zero, uint32_t{0}, ZIP64_PLACEHOLDER);
    central_directory_ += std::string(CENTRAL_HEADER_SIGNATURE) + pack_values(ZIP64_VERSION) + shared_fields +
                          central_fields + name + central_extra;
    offset_ += local_header.size() + size;
    ++member_count_;
}

void ZipWriter::commit() {
    const uint64_t directory_size = central_directory_.size();
    const uint32_t disk = 0;
    const auto short_count = static_cast<uint16_t>(member_count_);
    file_.write(central_directory_);
    file_.write(ZIP64_END_RECORD_SIGNATURE);
    file_.write(pack_values(uint64_t{44}, ZIP64_VERSION, ZIP64_VERSION, disk, disk, member_count_, member_count_,
                            directory_size, offset_));
    file_.write(ZIP64_LOCATOR_SIGNATURE);
    file_.write(pack_values(disk, offset_ + directory_size, uint32_t{1}));
    file_.write(END_RECORD_SIGNATURE);
    file_.write(pack_values(disk, short_count, short_count, ZIP64_PLACEHOLDER, ZIP64_PLACEHOLDER, uint16_t{0}));
    file_.commit();
}

}  // namespace rfmatch
