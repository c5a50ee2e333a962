// The choice among copies of NVIDIA's libraries, on folders of empty files; and the checks of driver and GPU.
#include "runtime/search.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "runtime/compatibility.h"
#include "runtime/error.h"

namespace octavo::tests {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

#define EXPECT_SAYS(message, words) EXPECT_NE(std::string(message).find(words), std::string::npos) << (message)

class Folders : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  std::string file(const std::string& path, const std::string& content = "") {
    fs::create_directories((root / path).parent_path());
    std::ofstream(root / path) << content;
    return root / path;
  }

  std::string cudnn_wheel(const std::string& folder, int minor) {
    file(folder + "/include/cudnn_version.h", text("#define CUDNN_MAJOR 9\n#define CUDNN_MINOR ", minor, '\n'));
    return file(folder + "/lib/libcudnn.so.9");
  }

  std::string system_cudnn(int minor) {
    fs::create_symlink(file(text("usr/libcudnn.so.9.", minor, ".1")), root / "usr/libcudnn.so.9");
    return root / "usr/libcudnn.so.9";
  }

  // The copies that may be loaded, best first.
  [[nodiscard]] Strings usable(Library library) const {
    Strings paths;
    for (const Copy& copy : find_copies(library, search)) {
      if (copy.refusal.empty()) paths.push_back(copy.path);
    }
    return paths;
  }

  [[nodiscard]] std::string explanation(Library library) const {
    return explain_absence(library, search, find_copies(library, search));
  }

  fs::path root = fs::temp_directory_path() / text("octavo search ", getpid());
  Search search{
      .cuda_majors = {13, 12}, .packages = {root / "missing", root / "site", root / "other"}, .system = {root / "usr"}};
};

TEST_F(Folders, TheWheelsOfCuda13ShareAFolder) {
  const std::string cublas = file("site/nvidia/cu13/lib/libcublasLt.so.13");
  const std::string nvrtc = file("site/nvidia/cu13/lib/libnvrtc.so.13");
  const std::string cudnn = cudnn_wheel("site/nvidia/cudnn", 19);
  EXPECT_EQ(usable(Library::kCublasLt), Strings{cublas});
  EXPECT_EQ(usable(Library::kNvrtc), Strings{nvrtc});
  EXPECT_EQ(usable(Library::kCudnn), Strings{cudnn});
}

TEST_F(Folders, TheWheelsOfCuda12HaveAFolderEach) {
  const std::string cublas = file("site/nvidia/cublas/lib/libcublasLt.so.12");
  const std::string nvrtc = file("other/nvidia/cuda_nvrtc/lib/libnvrtc.so.12");
  EXPECT_EQ(usable(Library::kCublasLt), Strings{cublas});
  EXPECT_EQ(usable(Library::kNvrtc), Strings{nvrtc});
}

TEST_F(Folders, TheReleaseOfTheBuildComesFirst) {
  const std::string twelve = file("site/nvidia/cublas/lib/libcublasLt.so.12");
  const std::string thirteen = file("other/nvidia/cu13/lib/libcublasLt.so.13");
  EXPECT_EQ(usable(Library::kCublasLt), (Strings{thirteen, twelve}));
  search.cuda_majors = {12, 13};
  EXPECT_EQ(usable(Library::kCublasLt), (Strings{twelve, thirteen}));
}

TEST_F(Folders, TheCaseOfAWheelsFolderDoesNotMatter) {
  const std::string cudnn = cudnn_wheel("site/NVIDIA/cuDNN", 19);
  EXPECT_EQ(usable(Library::kCudnn), Strings{cudnn});
}

TEST_F(Folders, AWheelComesBeforeANewerSystemCopy) {
  const std::string system = system_cudnn(20), wheel = cudnn_wheel("site/nvidia/cudnn", 12);
  EXPECT_EQ(usable(Library::kCudnn), (Strings{wheel, system}));
}

TEST_F(Folders, ALoadedCopyShutsOutTheOthers) {
  cudnn_wheel("site/nvidia/cudnn", 19);
  const std::string system = system_cudnn(12);
  search.loaded = {{system, Origin::kProcess, Version{9, 12}}};
  EXPECT_EQ(usable(Library::kCudnn), Strings{system});
  EXPECT_EQ(find_copies(Library::kCudnn, search).size(), 2);
}

TEST_F(Folders, ACopyThatIsTooOldIsPassedOver) {
  cudnn_wheel("site/nvidia/cudnn", 9);
  const std::string system = system_cudnn(10);
  EXPECT_EQ(usable(Library::kCudnn), Strings{system});
}

TEST_F(Folders, ALoadedCopyThatIsTooOldIsNamedWithTheNewerOne) {
  const std::string wheel = cudnn_wheel("site/nvidia/cudnn", 19), system = system_cudnn(1);
  search.loaded = {{system, Origin::kProcess, Version{9, 1}}};
  EXPECT_EQ(usable(Library::kCudnn), Strings{});
  const std::string message = explanation(Library::kCudnn);
  EXPECT_SAYS(message, system + " (9.1, already loaded in this process): it is 9.1, and Octavo needs 9.10 or later");
  EXPECT_SAYS(message, wheel + " (9.19, from NVIDIA's wheels): another copy is already loaded");
  EXPECT_SAYS(message, "LD_LIBRARY_PATH");
}

TEST_F(Folders, WithNoCopyTheMessageNamesThePackage) {
  file("site/nvidia/cudnn/lib/libcudnn.so.8");
  fs::create_symlink(root / "gone", root / "site/nvidia/cudnn/lib/libcudnn.so.9");
  EXPECT_EQ(usable(Library::kCudnn), Strings{});
  EXPECT_SAYS(explanation(Library::kCudnn), "cuDNN was not found: libcudnn.so.9");
  EXPECT_SAYS(explanation(Library::kCudnn),
              "`pip install --force-reinstall --no-deps \"nvidia-cudnn-cu13>=9.10,<10\"`");
  search.cuda_majors = {12, 13};
  EXPECT_SAYS(explanation(Library::kCublasLt), "nvidia-cublas-cu12");
}

TEST_F(Folders, OneFileUnderTwoNamesIsOneCopy) {
  const std::string cudnn = cudnn_wheel("site/nvidia/cudnn", 19);
  fs::create_directory_symlink(root / "site/nvidia/cudnn/lib", root / "usr");
  EXPECT_EQ(usable(Library::kCudnn), Strings{cudnn});
}

TEST_F(Folders, ThePartsComeFromTheCopysFolder) {
  const std::string graph = file("a/libcudnn_graph.so.9"), engines = file("a/libcudnn_engines_precompiled.so.9");
  const std::string builtins = file("a/libnvrtc-builtins.so.13.0");
  for (const char* other : {"a/libcudnn_graph.so", "a/libcudnn_cnn.so.9", "a/libnvrtc-builtins.alt.so.13.0",
                            "a/libnvrtc-builtins.so.13.0.88", "b/libcudnn_heuristic.so.9"}) {
    file(other);
  }
  EXPECT_EQ(find_parts(Library::kCudnn, file("a/libcudnn.so.9")), (Strings{graph, engines}));
  EXPECT_EQ(find_parts(Library::kNvrtc, file("a/libnvrtc.so.13")), Strings{builtins});
}

TEST(Compatibility, TheDriverMustHaveTheBuildsMajorVersion) {
  EXPECT_EQ(refuse_driver(Version{13, 0}, 13), "");
  EXPECT_EQ(refuse_driver(Version{13, 0}, 12), "");
  EXPECT_EQ(refuse_driver(Version{12, 2}, 12), "");
  EXPECT_SAYS(refuse_driver(Version{12, 8}, 13),
              "supports CUDA 12.8, and this Octavo was built with CUDA 13. Install driver 580");
  EXPECT_SAYS(refuse_driver(Version{12, 8}, 13), "rebuild Octavo with CUDA 12.9");
  EXPECT_SAYS(refuse_driver({}, 12), "libcuda.so.1 was not found. Install driver 525");
}

std::string verdict(int capability, const Build& build, Version driver = {13, 0}) {
  try {
    return text(usable_capability(capability, build, driver));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Compatibility, AGpuNeedsKernelsThatItCanRun) {
  const Build all{{13, 0}, {"75", "80", "89", "90a"}, {"89"}};
  for (const int capability : {75, 80, 86, 89, 90, 100, 120}) EXPECT_EQ(verdict(capability, all), text(capability));
  EXPECT_SAYS(verdict(70, all), "7.0, and Octavo needs 7.5");
  EXPECT_SAYS(verdict(100, {{13, 0}, {"90a"}, {"90a"}}), "no kernels for it");
  EXPECT_SAYS(verdict(80, {{13, 0}, {"89"}, {"89"}}), "OCTAVO_CUDA_ARCHITECTURES=80`");
  EXPECT_SAYS(verdict(90, {{13, 0}, {"89"}, {}}), "OCTAVO_CUDA_ARCHITECTURES=90a`");
  EXPECT_SAYS(verdict(120, {{12, 9}, {}, {"89"}}, {12, 8}), "PTX only up to CUDA 12.8");
}

TEST(Compatibility, HopperWithoutItsOwnKernelsIsPlannedForAsAda) {
  EXPECT_EQ(verdict(90, {{13, 0}, {}, {"75"}}), "89");
}

}  // namespace
}  // namespace octavo::tests
