"""Re-identification of a polyp that returns to view, by its appearance embedding."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from polypsight.core.geometry import FloatArray
from polypsight.tracking.settings import TrackingSettings

_MAX_EMBEDDINGS = 32  # per track
_DUPLICATE_SIMILARITY = 0.9  # an embedding this similar to a stored one is not stored
_MIN_MERGE_MARGIN = 0.1  # in similarity, between the best two matches
_MAX_LINKS = 3


@dataclass
class Gallery:
    """A diverse (n, channels) set of unit embeddings for each track ID of one procedure."""

    embeddings: dict[int, FloatArray] = field(default_factory=dict)

    def add_embedding(self, track_id: int, embedding: FloatArray) -> None:
        """Store `embedding` for `track_id`, unless it is a near duplicate."""
        stored = self.embeddings.get(track_id, np.empty((0, len(embedding)), np.float32))
        if (stored @ embedding).max(initial=-1) >= _DUPLICATE_SIMILARITY:
            return
        stored = np.vstack([stored, embedding])
        if len(stored) > _MAX_EMBEDDINGS:  # evict the most redundant one
            stored = np.delete(stored, np.tril(stored @ stored.T, -1).max(axis=1).argmax(), axis=0)
        self.embeddings[track_id] = stored

    def compute_similarity(self, track_id: int | None, embedding: FloatArray | None) -> float:
        """Return the highest cosine of `embedding` with `track_id`'s; 0 if either is unknown."""
        if embedding is None or track_id is None or track_id not in self.embeddings:
            return 0.0
        return float((self.embeddings[track_id] @ embedding).max())

    def identify_polyp(
        self,
        embedding: FloatArray | None,
        excluded_ids: Container[int | None],
        settings: TrackingSettings,
    ) -> tuple[int | None, tuple[int, ...]]:
        """Return the track ID that `embedding` matches, or else None and the IDs it resembles.

        A false merge would hide a polyp, so a match must be unambiguous.
        """
        similarities = {
            track_id: self.compute_similarity(track_id, embedding)
            for track_id in self.embeddings
            if track_id not in excluded_ids
        }
        ranked = sorted(similarities.items(), key=lambda item: -item[1])
        matches = [item for item in ranked if item[1] >= settings.merge_similarity]
        if matches and (len(matches) == 1 or matches[0][1] > matches[1][1] + _MIN_MERGE_MARGIN):
            return matches[0][0], ()
        links = [track_id for track_id, value in ranked if value >= settings.link_similarity]
        return None, tuple(links[:_MAX_LINKS])
