#include "plan/file.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/format.h"
#include "base/json.h"
#include "base/overloaded.h"
#include "base/parallel.h"
#include "plan/checksum.h"
#include "plan/fields.h"
#include "plan/safetensors.h"

namespace ingot::plan {
namespace {

using Tensors = std::map<std::string, HostTensor>;
using Strings = std::map<std::string, std::string>;

constexpr std::string_view kFormat = "2";  // it only adds keys to format 1
constexpr size_t kMostPlans = 256;
constexpr std::string_view kBlobPrefix = "ingot/";

template <class T>
concept Plain = std::is_arithmetic_v<T> || std::is_same_v<T, std::string>;

// `path` leads to the value from the root, and names its byte tensor if it has one.
class Writer {
 public:
  explicit Writer(Tensors& tensors) : tensors_(tensors) {}

  template <class T>
  Json write(T& value, const std::string& path) {
    if constexpr (Plain<T>) {
      return value;
    } else {
      Json object = Json::object();
      const auto field = [&](const char* key, auto&& member) {
        object[key] = write(member, path + "/" + key);
      };
      fields(field, value);
      return object;
    }
  }

  template <class T>
  Json write(std::vector<T>& values, const std::string& path) {
    Json array = Json::array();
    for (T& value : values) array.push_back(write(value, path + "/" + std::to_string(array.size())));
    return array;
  }

  template <class T>
  Json write(Optional<T>& optional, const std::string& path) {
    return write(optional.member, path);
  }

  Json write(Strings& values, const std::string& path) {
    Json object = Json::object();
    for (auto& [key, value] : values) {
      Blob blob{value};
      object[key] = write(blob, formatted("{}/{}", path, key));
    }
    return object;
  }

  Json write(Blob& blob, const std::string& path) {
    tensors_[path] = {DType::U8, {std::ssize(blob.bytes)}, {std::shared_ptr<void>(), blob.bytes.data()}};
    return path;
  }

  Json write(Argument& argument, const std::string& path) {
    Json object = std::visit([&](auto& value) { return write(value, path); }, argument);
    object["kind"] = kArgumentNames.at(argument.index());
    return object;
  }

  static Json write(Size& size, const std::string& /*path*/) {
    return size.is_constant() ? Json(size.constant()) : Json(to_string(size));
  }
  static Json write(DType& dtype, const std::string& /*path*/) { return to_string(dtype); }
  static Json write(Storage& storage, const std::string& /*path*/) {
    return kStorageNames.at(static_cast<size_t>(storage));
  }

 private:
  Tensors& tensors_;
};

template <size_t N>
size_t index_of(const Json& json, const std::array<std::string_view, N>& names) {
  const auto name = json.get<std::string>();
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail(ErrorKind::File, "its plan uses '{}', which needs a newer Ingot", name);
  return found - names.begin();
}

class Reader {
 public:
  explicit Reader(const Tensors& tensors) : tensors_(tensors) {}

  void read_plan(const Json& json, Plan& plan) {
    symbols_ = &plan.symbols;
    sizes_.clear();
    read(json, plan);
  }

  template <class T>
  void read(const Json& json, T& value) {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      value = integer_of<T>(json);
    } else if constexpr (Plain<T>) {
      json.get_to(value);
    } else {
      const Overloaded field{[&](const char* key, auto&& member) { read(json.at(key), member); },
                             [&]<class U>(const char* key, Optional<U>&& optional) {
                               if (json.contains(key)) read(json.at(key), optional.member);
                             }};
      fields(field, value);
    }
  }

  template <class T>
  void read(const Json& json, std::vector<T>& values) {
    for (const Json& each : json.get_ref<const Json::array_t&>()) read(each, values.emplace_back());
  }

  void read(const Json& json, Strings& values) {
    for (const auto& [key, each] : json.get_ref<const Json::object_t&>()) {
      Blob blob{values[key]};
      read(each, blob);
    }
  }

  void read(const Json& json, Blob& blob) {
    const auto found = tensors_.find(json.get<std::string>());
    if (found == tensors_.end()) fail(ErrorKind::File, "tensor '{}' is missing", json.get<std::string>());
    // Blobs are copied, so a small file could otherwise name one of them until memory runs out.
    if (!blobs_read_.insert(found->first).second)
      fail(ErrorKind::File, "blob '{}' is named twice", found->first);
    blob.bytes = bytes_of(found->second);
  }

  void read(const Json& json, Argument& argument) {
    const std::array<Argument, 4> kinds{Pointer{}, Integer{}, ErrorWord{}, TensorMap{}};
    argument = kinds.at(index_of(json.at("kind"), kArgumentNames));
    std::visit([&](auto& value) { read(json, value); }, argument);
  }

  void read(const Json& json, Size& size) {
    if (json.is_number_integer()) {
      size = integer_of<int64_t>(json);
      return;
    }
    const auto [known, is_new] = sizes_.try_emplace(json.get<std::string>());
    if (is_new) known->second = parse_size(known->first, *symbols_);
    size = known->second;
  }

  static void read(const Json& json, DType& dtype) { dtype = parse_dtype(json.get<std::string>()); }
  static void read(const Json& json, Storage& storage) {
    storage = static_cast<Storage>(index_of(json, kStorageNames));
  }

 private:
  const Tensors& tensors_;
  const std::vector<Symbol>* symbols_ = nullptr;
  std::set<std::string_view> blobs_read_;
  std::unordered_map<std::string, Size> sizes_;  // every layer repeats the same few
};

Strings checksums_of(const Tensors& tensors) {
  Strings sums;
  std::vector<std::pair<std::string*, std::string_view>> jobs;
  for (const auto& [name, tensor] : tensors) jobs.emplace_back(&sums[name], bytes_of(tensor));
  parallel_for(std::ssize(jobs), [&](int64_t i) { *jobs[i].first = checksum(jobs[i].second); });
  return sums;
}

void check_format(Strings& metadata) {
  if (!metadata.contains("ingot.format")) {
    fail(ErrorKind::File, "it holds no compiled model; if these are weights, pass the path to set_weights");
  }
  if (metadata["ingot.format"] != kFormat && metadata["ingot.format"] != "1") {
    fail(ErrorKind::File, "it has format {}, and this Ingot reads formats 1 and {}; update Ingot",
         metadata["ingot.format"], kFormat);
  }
}

void check_sums(Safetensors& contents) {
  Strings& metadata = contents.metadata;
  if (metadata["ingot.checksum"] != checksum(metadata["ingot.plans"] + metadata["ingot.checksums"])) {
    fail(ErrorKind::File, "its plan is damaged; copy or compile it again");
  }
  auto expected = Json::parse(metadata["ingot.checksums"]).get<Strings>();
  for (const auto& [name, sum] : checksums_of(contents.tensors)) {
    if (expected[name] != sum)
      fail(ErrorKind::File, "tensor '{}' is damaged; copy or compile it again", name);
    expected.erase(name);
  }
  if (!expected.empty()) fail(ErrorKind::File, "tensor '{}' is missing", expected.begin()->first);
}

File decode(Safetensors contents, Checksums checksums) {
  check_format(contents.metadata);
  if (checksums == Checksums::Check) check_sums(contents);
  const Json plans = Json::parse(contents.metadata["ingot.plans"]);
  if (plans.size() > kMostPlans)
    fail(ErrorKind::File, "it has {} plans, and the limit is {}", plans.size(), kMostPlans);
  File file;
  Reader reader(contents.tensors);
  for (const Json& plan : plans.get_ref<const Json::array_t&>())
    reader.read_plan(plan, file.plans.emplace_back());
  validate(file.plans);
  for (const Weight& weight : file.plans[0].weights) {
    const std::string& name = weight.names.front();
    const HostTensor& value = file.weights.emplace_back(contents.tensors[name]);
    if (value.data ? value.dtype != weight.dtype || value.shape != weight.shape : !weight.swappable) {
      fail(ErrorKind::File, "tensor '{}' is not the {} {} that the plan declares", name, weight.dtype,
           weight.shape);
    }
  }
  return file;
}

}  // namespace

File read_file(const std::string& path) {
  const FileBytes file = read_bytes(path);
  if ((has_suffix(path, ".onnx") || has_suffix(path, ".pt2")) && !is_safetensors(file)) {
    fail(ErrorKind::File,
         "cannot load '{0}': it is a source, not a compiled model; first run: ingot compile {0}", path);
  }
  return read_file(file, Checksums::Check);
}

File read_file(const FileBytes& file, Checksums checksums) {
  const std::string& path = file.path;
  Safetensors contents = read_safetensors(file);
  try {
    return decode(std::move(contents), checksums);
  } catch (const Error& error) {
    fail(ErrorKind::File, "cannot load '{}': {}", path, error.what());
  } catch (const Json::exception& error) {
    fail(ErrorKind::File, "cannot load '{}': its plan is malformed: {}", path, error.what());
  }
}

void write_file(const std::string& path, const std::vector<Plan>& plans,
                const std::vector<HostTensor>& weights) {
  Safetensors contents;
  // The lists of fields take mutable structs, for the reader's sake. The writer changes nothing.
  const Json json = Writer(contents.tensors).write(const_cast<std::vector<Plan>&>(plans), "ingot");
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::string& name = plans.at(0).weights.at(i).names.front();
    if (name.starts_with(kBlobPrefix) || name == "__metadata__") {
      fail(ErrorKind::File, "cannot write '{}': the file format reserves the name '{}'; rename that weight",
           path, name);
    }
    if (weights[i].data) contents.tensors[name] = weights[i];
  }
  const std::string text = dump(json), sums = dump(checksums_of(contents.tensors));
  contents.metadata = {{"ingot.format", std::string(kFormat)},
                       {"ingot.plans", text},
                       {"ingot.checksums", sums},
                       {"ingot.checksum", checksum(text + sums)}};
  write_safetensors(path, contents);
}

}  // namespace ingot::plan
