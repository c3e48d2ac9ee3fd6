#include "npz.hpp"

#include <iconv.h>

#include <algorithm>
#include <optional>

#include "rfmatch/errors.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

constexpr std::string_view NPY_MAGIC("\x93NUMPY\1\0", 8);
constexpr std::size_t NPY_PREFIX_BYTES = NPY_MAGIC.size() + sizeof(std::uint16_t);
constexpr std::size_t NPY_ALIGNMENT_BYTES = 64;
constexpr std::size_t CODE_POINT_BYTES = 4;

// Returns `text` converted between two of iconv's encodings, or nothing if it is invalid.
std::optional<std::string> convert_encoding(std::string text, const char* source, const char* target) {
    std::string converted(CODE_POINT_BYTES * text.size(), '\0');
    char* input = text.data();
    char* output = converted.data();
    std::size_t input_size = text.size();
    std::size_t free_size = converted.size();
    const iconv_t converter = iconv_open(target, source);
    iconv(converter, &input, &input_size, &output, &free_size);
    iconv_close(converter);
    if (input_size > 0) return std::nullopt;
    return converted.substr(0, converted.size() - free_size);
}

// Returns the text between `prefix` and the next `terminator` in a .npy header.
std::string find_header_value(std::string_view header, std::string_view prefix, char terminator) {
    const std::size_t start = header.find(prefix);
    if (start == header.npos) throw FormatError(join_text("a .npy header lacks ", prefix));
    header.remove_prefix(start + prefix.size());
    return std::string(header.substr(0, header.find(terminator)));
}

std::string format_shape(const Shape& shape) {
    std::string text;
    for (const auto size : shape) text += (size == ANY_SIZE ? "N" : std::to_string(size)) + ",";
    return "(" + text + ")";
}

}  // namespace

NpzReader::NpzReader(std::string archive) {
    for (const auto& [file_name, content] : unpack_zip(storage_.emplace_back(std::move(archive)), storage_)) {
        arrays_.emplace(std::filesystem::path(file_name).stem(), parse_npy(content));
    }
}

NpzReader::StoredArray NpzReader::parse_npy(std::string_view content) {
    if (slice_bytes(content, 0, NPY_MAGIC.size()) != NPY_MAGIC) throw FormatError("a member is not in .npy format 1.0");
    const auto header = slice_bytes(content, NPY_PREFIX_BYTES, read_value<std::uint16_t>(content, NPY_MAGIC.size()));
    if (find_header_value(header, "'fortran_order': ", ',') != "False") throw FormatError("an array is column-major");
    StoredArray array{find_header_value(header, "'descr': '", '\''), {}, {}};

    char byte_order = 0;
    char kind = 0;
    std::uint32_t item_size = 0;
    std::istringstream(array.dtype) >> byte_order >> kind >> item_size;
    if (item_size == 0) throw FormatError("an array has the unsupported type " + array.dtype);
    std::uint64_t byte_count = item_size * (kind == 'U' ? CODE_POINT_BYTES : 1);
    std::istringstream sizes(find_header_value(header, "'shape': (", ')'));
    for (std::int64_t size; sizes >> size; sizes.ignore()) {
        if (size < 0 || __builtin_mul_overflow(byte_count, size, &byte_count)) throw FormatError("a shape is invalid");
        array.shape.push_back(size);
    }
    content.remove_prefix(NPY_PREFIX_BYTES + header.size());
    if (content.size() != byte_count) throw FormatError("the size of an array differs from its shape");
    array.data = content;
    return array;
}

const NpzReader::StoredArray& NpzReader::find_array(const std::string& name) const {
    if (!has_array(name)) throw FormatError("it has no array '" + name + "'");
    return arrays_.at(name);
}

std::string_view NpzReader::get_data(const std::string& name, const std::string& dtype, const Shape& shape) const {
    const auto& array = find_array(name);
    const auto is_accepted = [](auto expected, auto actual) { return expected == ANY_SIZE || expected == actual; };
    const bool has_shape = std::equal(shape.begin(), shape.end(), array.shape.begin(), array.shape.end(), is_accepted);
    if (array.dtype != dtype || !has_shape) {
        throw FormatError(join_text("'", name, "' is ", array.dtype, " of shape ", format_shape(array.shape),
                                    ", expected ", dtype, " of shape ", format_shape(shape)));
    }
    return array.data;
}

std::string NpzReader::read_string(const std::string& name) const {
    const auto& dtype = find_array(name).dtype;
    const auto text = convert_encoding(std::string(get_data(name, dtype, {})), "UCS-4LE", "UTF-8");
    if (dtype.rfind("<U", 0) != 0 || !text) throw FormatError("'" + name + "' is not a Unicode string");
    return text->c_str();  // without the padding
}

void NpzWriter::add_string(const std::string& name, const std::string& text) {
    auto data = convert_encoding(text, "UTF-8", "UCS-4LE");
    if (!data) throw InputError("'" + name + "' must be valid UTF-8");
    data->resize(std::max(data->size(), CODE_POINT_BYTES));
    add_data(name, join_text("<U", data->size() / CODE_POINT_BYTES), {}, {*data});
}

void NpzWriter::add_data(const std::string& name, const std::string& dtype, const Shape& shape,
                         std::vector<std::string_view> chunks) {
    auto header = "{'descr': '" + dtype + "', 'fortran_order': False, 'shape': " + format_shape(shape) + "}";
    header.append(NPY_ALIGNMENT_BYTES - (NPY_PREFIX_BYTES + header.size()) % NPY_ALIGNMENT_BYTES, ' ');
    header.back() = '\n';
    const auto prefix = std::string(NPY_MAGIC) + pack_values(static_cast<std::uint16_t>(header.size())) + header;
    chunks.insert(chunks.begin(), prefix);
    zip_.add_member(name + ".npy", chunks);
}

}  // namespace rfmatch
