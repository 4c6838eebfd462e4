-- The files of lua/lib share their top-level definitions with each other and with the scripts.
std = "lua51"
allow_defined_top = true
max_line_length = 100
read_globals = {"redis", "cjson", "cmsgpack", "struct", "bit", "KEYS", "ARGV", "K"}
