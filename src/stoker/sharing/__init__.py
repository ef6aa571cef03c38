"""One model that stays in its process, and a stand-in through which workers call it."""
