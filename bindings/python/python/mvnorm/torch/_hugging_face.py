"""Models that the first release pickled name these two classes."""

from mvnorm.torch._eager import Traced

LlamaStyle = GemmaStyle = Traced
