#include "base/format.h"
#include "base/json.h"
#include "runtime/generator.h"

namespace ingot::runtime {

GenerationOptions parse_generation_options(const std::string& json) {
  GenerationOptions object;
  std::string subject = "the generation settings are malformed";
  try {
    const Json given = Json::parse(json);
    const auto field = [&](const char* key, auto& member) {
      if (!given.contains(key) || given.at(key).is_null()) return;
      subject = formatted("{} cannot be {}", key, given.at(key).dump());
      given.at(key).get_to(member);
    };
    INGOT_FIELDS(max_new_tokens, max_length, min_new_tokens, min_length, do_sample, temperature, top_p,
                 repetition_penalty, top_k, seed, eos_token_id, suppress_tokens, begin_suppress_tokens,
                 forced_eos_token_id, pad_token_id, forced_bos_token_id, decoder_start_token_id, lacking);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // it starts with the library's [code]
    fail(ErrorKind::Input, "{}: {}", subject, message.substr(message.find(']') + 2));
  }
  return object;
}

void check_generation_options(const GenerationOptions& options, int64_t vocabulary) {
  if (!options.lacking.empty()) {
    fail(ErrorKind::Input,
         "the model generates with {}, which only transformers' own loop has; generate from Python with "
         "transformers installed, or say in the options that you do without",
         join(options.lacking, ", "));
  }
  const auto require = [](bool holds, std::string_view name, auto value, std::string_view wanted) {
    if (!holds) fail(ErrorKind::Input, "{} is {}, but must be {}", name, value, wanted);
  };
  require(options.max_new_tokens >= 0, "max_new_tokens", options.max_new_tokens, "positive");
  require(options.repetition_penalty > 0, "repetition_penalty", options.repetition_penalty, "positive");
  if (options.do_sample) {
    require(options.temperature > 0, "temperature", options.temperature,
            "positive; for the likeliest token, do not sample");
    require(options.top_p >= 0 && options.top_p <= 1, "top_p", options.top_p, "from 0 to 1");
    require(options.top_k >= 0, "top_k", options.top_k, "positive, or 0 for all tokens");
  }
  const std::string token = formatted("a token, below {}", vocabulary);
  require(options.forced_bos_token_id < vocabulary, "forced_bos_token_id", options.forced_bos_token_id,
          token);
  for (const int64_t forced : options.forced_eos_token_id)
    require(forced >= 0 && forced < vocabulary, "forced_eos_token_id", forced, token);
}

}  // namespace ingot::runtime
