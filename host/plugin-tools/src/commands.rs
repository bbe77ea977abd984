//! `trainer plugin`: the commands for people who write plugins.

use trainer_base::ConfigError;
use trainer_base::output::print_line;
use trainer_base::text::shell_word;
use trainer_packaging::{Project, inspect};

use crate::args::PluginCommand;
use crate::{call, check};

pub fn main(command: PluginCommand) -> Result<u8, ConfigError> {
    match command {
        PluginCommand::New { kind, name, lang } => {
            let made = Project::create(&name, kind, lang);
            let project = made.map_err(|error| ConfigError::new("plugin new", error))?;
            print_line(format_args!(
                "Made {0}. Next:\n  cd {0}\n  trainer plugin build\n  \
                 trainer plugin check plugins/{1}.wasm\n  trainer --plugins plugins",
                shell_word(&name.to_string_lossy()),
                project.name
            ));
        }
        PluginCommand::Build { folder } => {
            let built = Project::open(&folder).and_then(|project| project.build());
            let built = built.map_err(|error| ConfigError::new("plugin build", error))?;
            let here = std::env::current_dir().unwrap_or_default();
            print_line(format_args!(
                "Built {}",
                built.strip_prefix(here).unwrap_or(&built).display()
            ));
        }
        PluginCommand::Check(args) => return check::main(&args),
        PluginCommand::Call(args) => return call::main(&args),
        PluginCommand::Inspect { file, json } => inspect::inspect(&file, json)?,
        PluginCommand::List { plugins, json } => inspect::list(&plugins, json)?,
    }
    Ok(0)
}
