"""The embedded store of episodes: a folder that many processes append to while others read."""

from stepfeed.stores.episode_log.log import EpisodeLog
from stepfeed.stores.episode_log.manifest import is_episode_log

__all__ = ["EpisodeLog", "is_episode_log"]
