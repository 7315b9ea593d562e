// The byte-level BPE tokenizer of GPT-2, SmolLM2 and their like.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

class Tokenizer {
 public:
  // Takes the text of a tokenizer.json, and throws if it needs a feature that is not implemented.
  // Its padding and truncation settings are ignored, as they only record the last encoded batch.
  explicit Tokenizer(const std::string& description);

  std::vector<int64_t> encode(std::string_view text) const;

  // Returns a token's bytes, which may be a part of a character. A special token has none.
  std::string decode(int64_t id) const;

 private:
  struct Merge {
    size_t rank;
    int64_t id;
  };
  using AddedTokens = std::map<std::string, int64_t>;

  void encode_added(std::string_view text, size_t pass, std::vector<int64_t>& ids) const;
  void encode_word(std::string_view word, std::vector<int64_t>& ids) const;

  // Added tokens that match the raw text are found first, and then those that match the normalized text.
  std::array<AddedTokens, 2> added_;
  // Each pattern splits the pieces that the one before it left.
  std::vector<std::string> patterns_;
  std::array<std::optional<int64_t>, 256> byte_ids_;
  std::map<std::pair<int64_t, int64_t>, Merge> merges_;
  std::unordered_map<int64_t, std::string> texts_;
};
