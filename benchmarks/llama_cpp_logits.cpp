// logits MODEL.gguf TOKEN... writes llama.cpp's logits for every position, as raw floats.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int count, char** arguments) {
  const int tokens = count - 2;
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = tokens;
  settings.n_threads_batch = 2;
  llama_context* context = llama_init_from_model(model, settings);
  llama_batch batch = llama_batch_init(tokens, 0, 1);
  batch.n_tokens = tokens;
  for (int i = 0; i < tokens; ++i) {
    batch.token[i] = std::atoi(arguments[2 + i]);
    batch.pos[i] = i;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = 0;
    batch.logits[i] = true;
  }
  if (llama_decode(context, batch) != 0) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int i = 0; i < tokens; ++i) {
    std::fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
  }
}
