//! `trainer keys`: the config's reference, made from the types that read it.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::json;
use trainer_base::output::{print_json, print_line};
use trainer_config::schema::Keys;
use trainer_config::{Config, MovingAverage, PluginTable};

pub fn print_keys(as_json: bool) {
    let (mut config, table) = (keys_of::<Config>(), keys_of::<PluginTable>());
    // A table's default is those of its keys.
    config.all.iter_mut().filter(|key| key.type_name == "table").for_each(|it| it.default = None);
    // A plugin table's schema has no keys of one kind alone.
    let mut averages = keys_of::<MovingAverage>().all;
    averages.iter_mut().for_each(|key| key.name.insert_str(0, "model.moving_averages."));
    config.all.extend(averages);
    if as_json {
        return print_json(&json!({ "config": config.all, "plugin_table": table.all }));
    }
    config.print("");
    print_line("\nIn a plugin table, besides the plugin's own (`trainer plugin inspect NAME`):");
    table.print("");
}

fn keys_of<T: JsonSchema>() -> Keys {
    let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
    Keys::of(T::json_schema(&mut settings.into_generator()).as_value())
}
