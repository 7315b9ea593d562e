cmake_minimum_required(VERSION 3.18)
project(run_model CXX)

find_package(Torch REQUIRED)

add_executable(run_model main.cpp)
target_compile_features(run_model PRIVATE cxx_std_20)
target_link_libraries(run_model PRIVATE ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})

# Only the tokenizer needs more than LibTorch.
find_package(nlohmann_json QUIET)
find_path(PCRE2_INCLUDE_DIR pcre2.h)
find_library(PCRE2_LIBRARY pcre2-8)
if(nlohmann_json_FOUND AND PCRE2_INCLUDE_DIR AND PCRE2_LIBRARY)
  add_executable(generate generate.cpp tokenizer.cpp)
  target_compile_features(generate PRIVATE cxx_std_20)
  target_include_directories(generate PRIVATE ${PCRE2_INCLUDE_DIR})
  target_link_libraries(generate PRIVATE ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS} nlohmann_json::nlohmann_json
                                         ${PCRE2_LIBRARY})
else()
  message(STATUS "Leaving out generate: it needs nlohmann/json and PCRE2 (nlohmann-json3-dev, libpcre2-dev)")
endif()
