#include "tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace {

using nlohmann::json;

// GPT-2's pattern. \s is spelled out, as PCRE2's also takes U+180E.
constexpr char kWords[] = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\t-\r\x85\p{Z}\p{L}\p{N}]+)"
                          R"(|[\t-\r\x85\p{Z}]+(?![^\t-\r\x85\p{Z}])|[\t-\r\x85\p{Z}]+)";

void require(bool is_implemented, const std::string& feature) {
  if (!is_implemented) throw std::runtime_error("This example's tokenizer does not implement " + feature);
}

std::string type_of(const json& step) { return step.is_null() ? "none" : step.value("type", "unnamed"); }

void require_unset(const json& object, std::initializer_list<const char*> options) {
  for (const char* option : options) {
    json value = object.value(option, json());
    require(value.is_null() || value == false || value == "" || value == 0,
            "the option " + std::string(option));
  }
}

void check_steps(json& root) {
  json& model = root["model"];
  // Early files do not name their model.
  require(model.contains("merges"), "the model " + type_of(model) + ", only BPE");
  require(root["normalizer"].is_null(), "the normalizer " + type_of(root["normalizer"]));
  require(type_of(root["decoder"]) == "ByteLevel", "the decoder " + type_of(root["decoder"]));
  require_unset(model, {"dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix",
                        "byte_fallback", "ignore_merges"});
  json& after = root["post_processor"];
  bool adds_nothing = after.is_null() || type_of(after) == "ByteLevel" ||
                      (type_of(after) == "TemplateProcessing" && after["single"].size() == 1);
  require(adds_nothing, "the post-processor " + type_of(after) + ", which may add tokens");
}

std::vector<std::string> patterns_of(const json& pre_tokenizer) {
  json steps =
      type_of(pre_tokenizer) == "Sequence" ? pre_tokenizer.at("pretokenizers") : json::array({pre_tokenizer});
  require(!steps.empty(), "the pre-tokenizer none");
  std::vector<std::string> patterns;
  for (const json& step : steps) {
    bool is_last = &step == &steps.back();
    require(type_of(step) == (is_last ? "ByteLevel" : "Digits"),
            "the pre-tokenizer " + type_of(step) + ", only ByteLevel, alone or after Digits");
    require_unset(step, {"add_prefix_space"});
    if (!is_last) {
      patterns.push_back(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (step.value("use_regex", true)) {
      patterns.push_back(kWords);
    }
  }
  return patterns;
}

// The vocabulary writes each byte as a visible character: itself, or else the next one from U+0100.
std::map<std::string, char> byte_alphabet() {
  std::map<std::string, char> bytes;
  int spare = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    int code = is_visible ? byte : spare++;
    std::string two_bytes{char(0xC0 | code >> 6), char(0x80 | (code & 0x3F))};
    bytes[code < 0x80 ? std::string(1, char(code)) : two_bytes] = char(byte);
  }
  return bytes;
}

// The bytes that a token stands for. One that is not written in that alphabet stands for itself.
std::string bytes_of(const std::string& token) {
  static const std::map<std::string, char> alphabet = byte_alphabet();
  std::string bytes;
  for (size_t at = 0; at < token.size();) {
    auto letter = alphabet.find(token.substr(at, token[at] & 0x80 ? 2 : 1));
    if (letter == alphabet.end()) return token;
    bytes += letter->second;
    at += letter->first.size();
  }
  return bytes;
}

// The matches of the pattern in each text, and what lies between them.
std::vector<std::string_view> split(const std::vector<std::string_view>& texts, const std::string& pattern) {
  int error;
  PCRE2_SIZE offset;
  std::shared_ptr<pcre2_code> code(
      pcre2_compile(PCRE2_SPTR(pattern.data()), pattern.size(), PCRE2_UTF, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) throw std::runtime_error("PCRE2 was built without Unicode");
  std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match.get());

  std::vector<std::string_view> pieces;
  for (std::string_view text : texts) {
    size_t at = 0;
    while (at < text.size()) {
      // The first search checks all of the text.
      uint32_t flags = at == 0 ? 0 : PCRE2_NO_UTF_CHECK;
      int found =
          pcre2_match(code.get(), PCRE2_SPTR(text.data()), text.size(), at, flags, match.get(), nullptr);
      if (found == PCRE2_ERROR_NOMATCH) break;
      if (found < 0) throw std::runtime_error("The text is not UTF-8");
      if (span[0] > at) pieces.push_back(text.substr(at, span[0] - at));
      pieces.push_back(text.substr(span[0], span[1] - span[0]));
      at = span[1];
    }
    if (at < text.size()) pieces.push_back(text.substr(at));
  }
  return pieces;
}

}  // namespace

Tokenizer::Tokenizer(const std::string& description) {
  json root = json::parse(description);
  check_steps(root);
  patterns_ = patterns_of(root["pre_tokenizer"]);

  auto vocabulary = root["model"].at("vocab").get<std::unordered_map<std::string, int64_t>>();
  for (const auto& [token, id] : vocabulary) texts_[id] = bytes_of(token);
  for (const auto& [letter, byte] : byte_alphabet()) {
    if (vocabulary.contains(letter)) byte_ids_[uint8_t(byte)] = vocabulary[letter];
  }
  size_t rank = 0;
  for (const json& merge : root["model"]["merges"]) {
    // Older files write a pair as one string.
    std::string pair =
        merge.is_string() ? std::string(merge) : std::string(merge.at(0)) + ' ' + std::string(merge.at(1));
    std::string left = pair.substr(0, pair.find(' ')), right = pair.substr(left.size() + 1);
    merges_[{vocabulary.at(left), vocabulary.at(right)}] = {rank++, vocabulary.at(left + right)};
  }
  for (const json& token : root["added_tokens"]) {
    require_unset(token, {"single_word", "lstrip", "rstrip"});
    std::string content = token.at("content");
    int64_t id = token.at("id");
    if (!content.empty()) added_[token.value("normalized", false)][content] = id;
    texts_[id] = token.value("special", false) ? "" : content;
  }
}

std::vector<int64_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int64_t> ids;
  encode_added(text, 0, ids);
  return ids;
}

std::string Tokenizer::decode(int64_t id) const {
  // A model may have more rows than its tokenizer has tokens.
  return texts_.contains(id) ? texts_.at(id) : "";
}

// Cuts the text at the added tokens of this pass, and hands the rest to the next, or at last to BPE.
void Tokenizer::encode_added(std::string_view text, size_t pass, std::vector<int64_t>& ids) const {
  if (pass == added_.size()) {
    std::vector<std::string_view> words{text};
    for (const std::string& pattern : patterns_) words = split(words, pattern);
    for (std::string_view word : words) encode_word(word, ids);
    return;
  }
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    // In reverse order, a token comes before those that it starts with, so the longest one wins.
    auto token = std::find_if(added_[pass].rbegin(), added_[pass].rend(),
                              [&](const auto& each) { return text.substr(at).starts_with(each.first); });
    if (token == added_[pass].rend()) {
      ++at;
      continue;
    }
    encode_added(text.substr(start, at - start), pass + 1, ids);
    ids.push_back(token->second);
    at += token->first.size();
    start = at;
  }
  encode_added(text.substr(start), pass + 1, ids);
}

// Starts from single bytes, and joins the neighbours of the lowest rank for as long as there are any.
void Tokenizer::encode_word(std::string_view word, std::vector<int64_t>& ids) const {
  std::vector<int64_t> parts;
  for (uint8_t byte : word) {
    // The tokenizers library also drops a byte that the vocabulary lacks.
    if (byte_ids_[byte]) parts.push_back(*byte_ids_[byte]);
  }
  while (true) {
    const Merge* best = nullptr;
    size_t position = 0;
    for (size_t i = 0; i + 1 < parts.size(); ++i) {
      auto merge = merges_.find({parts[i], parts[i + 1]});
      if (merge != merges_.end() && (!best || merge->second.rank < best->rank)) {
        best = &merge->second;
        position = i;
      }
    }
    if (!best) break;
    parts[position] = best->id;
    parts.erase(parts.begin() + position + 1);
  }
  ids.insert(ids.end(), parts.begin(), parts.end());
}
