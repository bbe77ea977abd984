//! Files that plugins have asked to keep. They wait here, as some come before there is a folder,
//! and no step waits for a disk.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use trainer_base::limits::{KEPT_FILES, Size};
use trainer_base::lock;
use trainer_sandbox::Keeper;

#[derive(Default)]
pub struct KeptFiles(Mutex<Vec<KeptFile>>);

impl KeptFiles {
    pub fn keeper(self: &Arc<Self>, most: Size) -> Keeper {
        let this = self.clone();
        Arc::new(move |plugin: &str, name: &str, contents: Vec<u8>| {
            this.add(KeptFile { plugin: plugin.into(), name: name.into(), contents }, most)
        })
    }

    pub fn add(&self, file: KeptFile, most: Size) -> Result<(), String> {
        let mut waiting = lock(&self.0);
        waiting.retain(|other| (&other.plugin, &other.name) != (&file.plugin, &file.name));
        let bytes: usize = waiting.iter().chain([&file]).map(|file| file.contents.len()).sum();
        if bytes > most.bytes() || waiting.len() >= KEPT_FILES {
            return Err(format!("more than {most} or {KEPT_FILES} files (limits.kept_files)"));
        }
        waiting.push(file);
        Ok(())
    }

    pub fn take(&self) -> Vec<KeptFile> {
        std::mem::take(&mut lock(&self.0))
    }
}

#[derive(Serialize, Deserialize)]
pub struct KeptFile {
    pub plugin: String,
    pub name: String,
    pub contents: Vec<u8>,
}
