#include "plan/disk.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <random>

#include "base/format.h"

namespace ingot::plan {
namespace {

struct Descriptor {
  const int number;
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

[[noreturn]] void refuse(std::string_view verb, const std::string& path, int error) {
  fail(ErrorKind::File, "cannot {} '{}': {}", verb, path, std::generic_category().message(error));
}

bool write_all(int file, const std::vector<std::string_view>& parts) {
  for (std::string_view rest : parts) {
    while (!rest.empty()) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  return true;
}

}  // namespace

MappedFile map_file(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.number < 0 || fstat(file.number, &status) != 0) refuse("read", path, errno);
  if (!S_ISREG(status.st_mode)) fail(ErrorKind::File, "cannot read '{}': it is not a regular file", path);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (data == MAP_FAILED) refuse("map", path, errno);  // NOLINT(performance-no-int-to-ptr)
  return {{data, [size](void* mapped) { munmap(mapped, size); }}, {static_cast<const char*>(data), size}};
}

void replace_file(const std::string& path, const std::vector<std::string_view>& parts) {
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored)) {
    fail(ErrorKind::File, "cannot write '{}': it exists and is not a regular file", path);
  }
  const std::string temporary = formatted("{}.{:08x}.partial", path, std::random_device()());
  const Descriptor file(open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number < 0) refuse("write", path, errno);
  if (!write_all(file.number, parts) || fdatasync(file.number) != 0 ||
      rename(temporary.c_str(), path.c_str()) != 0) {
    const int error = errno;
    unlink(temporary.c_str());
    refuse("write", path, error);
  }
}

}  // namespace ingot::plan
