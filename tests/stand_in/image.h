// Reads what a cubin or PTX of one kernel asks of a GPU, and refuses what the GPU or the driver cannot load.

#include <elf.h>

#include <string>
#include <string_view>

struct Image {
  bool is_ptx;
  int architecture;
  std::string kernel_name;
  int max_threads = 1024, registers = 32, static_shared_bytes = 0, parameter_bytes = 0;
};

// The number that follows `directive`, or zero.
static double ptx_number(const char* ptx, const char* directive) {
  const char* place = strstr(ptx, directive);
  return place ? strtod(place + strlen(directive), nullptr) : 0;
}

static CUresult read_ptx(const char* ptx, const Gpu& gpu, Image& image) {
  const char* entry = strstr(ptx, ".entry ");
  REQUIRE(entry, INVALID_IMAGE);
  entry += strlen(".entry ");
  image = {true, int(ptx_number(ptx, ".target sm_")), {entry, strchr(entry, '(')}};
  if (const int threads = ptx_number(ptx, ".maxntid ")) image.max_threads = threads;

  // CUDA 12.0 has PTX 8.0, and each release since has kept step.
  const int ptx_version = 10 * ptx_number(ptx, ".version ") + 0.5;
  const int driver_ptx_version = 10 * (DRIVER / 1000 - 4) + DRIVER % 1000 / 10;
  REQUIRE(ptx_version <= driver_ptx_version, UNSUPPORTED_PTX_VERSION);
  REQUIRE(image.architecture <= gpu.architecture, INVALID_PTX);
  REQUIRE(!strstr(ptx, "wgmma.") || gpu.architecture == 90, INVALID_PTX);
  REQUIRE(!strstr(ptx, ".e4m3.e4m3") || ptx_version >= 84, INVALID_PTX);
  return CUDA_SUCCESS;
}

// Each record of an .nv.info section has a format, a kind, and either a value or the size of its values.
static void read_attributes(const char* start, const char* end, Image& image) {
  enum : uint8_t { SIZED = 4, MAX_THREADS = 0x05, PARAMETER_BYTES = 0x19, REGISTERS = 0x2f };
  struct Record { uint8_t format, kind; uint16_t value; uint32_t values[2]; };
  while (start < end) {
    const Record* record = (const Record*)start;
    if (record->kind == MAX_THREADS) image.max_threads = record->values[0];
    if (record->kind == PARAMETER_BYTES) image.parameter_bytes = record->value;
    if (record->kind == REGISTERS) image.registers = record->values[1];
    start += 4 + (record->format == SIZED ? record->value : 0);
  }
}

static CUresult read_cubin(const char* bytes, const Gpu& gpu, Image& image) {
  const auto& header = *(const Elf64_Ehdr*)bytes;
  const bool has_new_abi = header.e_ident[EI_ABIVERSION] >= 8;
  image = {false, int(header.e_flags >> (has_new_abi ? 8 : 0) & 0xff)};
  REQUIRE(!has_new_abi || DRIVER >= (image.architecture >= 100 ? 12080 : 13000), INVALID_IMAGE);
  REQUIRE(image.architecture / 10 == gpu.architecture / 10, NO_BINARY_FOR_GPU);
  REQUIRE(image.architecture <= gpu.architecture, NO_BINARY_FOR_GPU);

  const auto* sections = (const Elf64_Shdr*)(bytes + header.e_shoff);
  for (const Elf64_Shdr* section = sections; section < sections + header.e_shnum; section++) {
    const std::string_view name = bytes + sections[header.e_shstrndx].sh_offset + section->sh_name;
    const char* contents = bytes + section->sh_offset;
    if (name.starts_with(".text.")) image.kernel_name = name.substr(strlen(".text."));
    if (name.starts_with(".nv.info")) read_attributes(contents, contents + section->sh_size, image);
    if (name.starts_with(".nv.shared.") && !name.starts_with(".nv.shared.reserved") && section->sh_size) {
      // From Hopper on, the section counts the driver's own part.
      image.static_shared_bytes = section->sh_size - (image.architecture >= 90 ? KIB : 0);
    }
  }
  REQUIRE(image.parameter_bytes <= 4 * KIB || DRIVER >= 12010, INVALID_IMAGE);
  return CUDA_SUCCESS;
}

static CUresult read_image(const char* bytes, const Gpu& gpu, Image& image) {
  return strncmp(bytes, ELFMAG, SELFMAG) == 0 ? read_cubin(bytes, gpu, image) : read_ptx(bytes, gpu, image);
}
