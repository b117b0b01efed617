"""The engine and its parts. It knows no particular extension. Other packages import from here."""

from stoker.engine.binding import accepts, signature_of
from stoker.engine.control import StopRequest
from stoker.engine.engine import Engine
from stoker.engine.extension import Extension, Part
from stoker.engine.fetcher import END, check_data, set_epoch
from stoker.engine.handlers import RemovableEventHandle
from stoker.engine.hook import RunHook
from stoker.engine.live_arguments import live
from stoker.engine.loop import EndEvents
from stoker.engine.state import State, Unstarted
from stoker.engine.triggers import Trigger, checked_trigger, is_same_trigger, required_trigger
