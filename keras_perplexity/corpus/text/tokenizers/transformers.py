"""The adapter for transformers' tokenizers.

Most run on the library `tokenizers`, whose adapter then answers for them. The others are written
in Python, some of them around SentencePiece.
"""

from typing import Any

from keras_perplexity.corpus.text.tokenizers import lost_text
from keras_perplexity.corpus.text.tokenizers.adapter import Adapter, Encoded, as_ids
from keras_perplexity.corpus.text.tokenizers.sentencepiece import SentencePieceAdapter
from keras_perplexity.corpus.text.tokenizers.tokenizers_library import (
    PLACEHOLDER_ID,
    TokenizersAdapter,
)


class TransformersAdapter(Adapter):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self.bos_id = tokenizer.bos_token_id
        self.eos_id = tokenizer.eos_token_id

        named_special_ids = set(tokenizer.all_special_ids)
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special or token_id in named_special_ids:
                self.markers[token_id] = token.content

        self._backend: TokenizersAdapter | None = None
        if hasattr(tokenizer, "backend_tokenizer"):
            self._backend = TokenizersAdapter(tokenizer.backend_tokenizer)
            self.prefix = self._backend.prefix
            self.unknown_id = self._backend.unknown_id
        else:
            template = tokenizer.build_inputs_with_special_tokens([PLACEHOLDER_ID])
            self.prefix = template[: template.index(PLACEHOLDER_ID)]
            self.unknown_id = tokenizer.unk_token_id

    def encode(self, text: str) -> Encoded:
        output = self._tokenizer(
            text,
            add_special_tokens=False,
            truncation=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,  # It would warn of each text that is longer than the model's context.
        )
        encoding = None
        if output.encodings:
            encoding = output.encodings[0]
        return Encoded(text, as_ids(output["input_ids"]), encoding)

    def count_tokens_before(self, encoded: Encoded, position: int) -> int | None:
        if self._backend is None or encoded.encoding is None:
            return None
        return self._backend.count_tokens_before(encoded, position)

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        if self._backend is not None and encoded.encoding is not None:
            return self._backend.lost_bytes(encoded, plain_text)

        # Decoding in Python is slow, so it is done only where there is a sign of a loss.
        has_unknown = self.unknown_id is not None and self.unknown_id in encoded.ids
        if not has_unknown and not getattr(self._tokenizer, "do_lower_case", False):
            return 0
        spelled = self._tokenizer.decode(encoded.ids.tolist(), skip_special_tokens=True)
        return lost_text.missing_bytes(plain_text, spelled)

    def token_bytes(self) -> dict[int, int] | None:
        lengths = None
        if self._backend is not None:
            lengths = self._backend.token_bytes()
        elif hasattr(self._tokenizer, "sp_model"):
            sentencepiece = SentencePieceAdapter(self._tokenizer.sp_model)
            lengths = sentencepiece.token_bytes_in(self._tokenizer.get_vocab())
        if lengths is None:
            return None
        special_ids = [*self._tokenizer.all_special_ids, *self.markers]
        return lengths | dict.fromkeys(special_ids, 0)
