//! `hf:` weights, from a hub of the test's own on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::support::{Project, assert_has};

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// How a model's name makes the hub behave is in [`answer`]. Gives the requests that it has had.
fn serve(project: &mut Project) -> Arc<Mutex<Vec<String>>> {
    project.train("train.max_steps=3");
    let weights = fs::read(project.path("out/model.safetensors")).unwrap();
    let (listener, requests) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (endpoint, heard) =
        (format!("http://{}", listener.local_addr().unwrap()), requests.clone());
    project
        .environment
        .extend([("HF_ENDPOINT", endpoint.into()), ("HF_HUB_CACHE", project.path("hub"))]);
    project.environment.extend([("HF_TOKEN", "secret".into()), ("NO_PROXY", "127.0.0.1".into())]);
    std::thread::spawn(move || {
        let mut held = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
            let is_first = heard.lock().unwrap().is_empty();
            heard.lock().unwrap().push(request.clone());
            if is_first && request.contains("busy") || request.contains("swamped") {
                let seconds = if request.contains("busy") { 1 } else { 9999 };
                _ = write!(
                    stream,
                    "HTTP/1.1 429 \r\nRetry-After: {seconds}\r\nContent-Length: 0\r\n\r\n"
                );
                continue;
            }
            answer(&mut stream, &request, &weights);
            held.extend(request.contains("stalls").then_some(stream));
        }
    });
    requests
}

fn answer(stream: &mut TcpStream, request: &str, weights: &[u8]) {
    let index = br#"{"weight_map": {"layers.0.weight": "shard.safetensors"}}"#;
    let weights =
        if request.contains("sharded") && request.contains("index") { index } else { weights };
    let (hash, length) = (format!("{:x}", Sha256::digest(weights)), weights.len());
    let etag = if request.contains("escapes") { "../../outside" } else { &hash };
    let status =
        [("absent", 404), ("sharded/resolve/main/model.safetensors ", 404), ("gated", 403)]
            .into_iter()
            .find(|(name, _)| request.contains(name));
    let range = request.split_once("range: bytes=").filter(|_| request.contains("drops"));
    let first = range.map_or(0, |(_, range)| range.split('-').next().unwrap().parse().unwrap());
    let size = if request.contains("overruns") { length / 2 } else { length };
    let (weights, length) = (&weights[first..], length - first);
    let head = format!(
        "HTTP/1.1 {} \r\nConnection: close\r\nX-Repo-Commit: {COMMIT}\r\nETag: \"{etag}\"\r\nX-Linked-Size: {size}\r\nContent-Length: {length}\r\n\r\n",
        status.map_or(if first > 0 { 206 } else { 200 }, |(_, status)| status)
    );
    let mut body = if request.starts_with("GET") { weights.to_vec() } else { Vec::new() };
    if request.contains("stalls") || request.contains("breaks") {
        body.truncate(length / 2);
    }
    if request.contains("drops") {
        body.truncate((first + length) / 5);
    }
    if request.contains("corrupts") {
        body.reverse();
    }
    _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

#[test]
fn weights_are_downloaded_once_and_then_read_from_the_cache() {
    let mut project = Project::digits();
    let requests = serve(&mut project);
    let served = project.tensors("out/model.safetensors");
    let words = "model.weights=hf:us/digits@v1/final/w.safetensors train.max_steps=0";
    project.train(words);
    assert_eq!(project.tensors("out/model.safetensors"), served);
    assert_eq!(
        project.tensors(&format!("hub/models--us--digits/snapshots/{COMMIT}/final/w.safetensors")),
        served
    );
    assert_has(
        &requests.lock().unwrap()[1],
        &["GET /us/digits/resolve/v1/final/w.safetensors", "Bearer secret"],
    );
    assert_has(project.read("out/config.toml"), &["hf:us/digits@v1"]);

    project.train(words);
    project.environment.push(("HF_HUB_OFFLINE", "1".into()));
    project.train(words);
    project.run("--overwrite model.weights=hf:us/other").exited(2).saying(&["HF_HUB_OFFLINE"]);
    assert_eq!(requests.lock().unwrap().len(), 2);
}

#[test]
fn a_sharded_model_is_fetched_through_its_index() {
    let mut project = Project::digits();
    let requests = serve(&mut project);
    let served = project.tensors("out/model.safetensors");
    project.train("model.weights=hf:us/sharded train.max_steps=0");
    assert_eq!(project.tensors("out/model.safetensors"), served);
    let shard = format!("GET /us/sharded/resolve/{COMMIT}/shard.safetensors");
    assert_has(requests.lock().unwrap().last().unwrap(), &[&shard]);
    project.environment.push(("HF_HUB_OFFLINE", "1".into()));
    project.train("model.weights=hf:us/sharded train.max_steps=0");
}

#[test]
#[ignore = "slow tier"]
fn a_download_that_fails_is_named_and_leaves_nothing_to_be_found() {
    let mut project = Project::digits();
    let requests = serve(&mut project);
    for (name, cause) in [
        ("us/absent", "does not exist"),
        ("us/gated", "HF_TOKEN"),
        ("us/stalls", "limits.io"),
        ("us/swamped", "limits.startup"),
        ("us/breaks", "/resolve/main/"),
        ("us/overruns", "longer than its stated"),
        ("us/corrupts", "SHA-256"),
        ("us/corrupts-sharded", "SHA-256"),
        ("us/escapes", "does not answer as the hub does"),
        ("us/../up", "hf:OWNER/NAME"),
    ] {
        project
            .run(&format!("--overwrite limits.io=1s model.weights=hf:{name}"))
            .exited(2)
            .saying(&[name, cause]);
        assert!(
            !project.path(&format!("hub/models--{}/snapshots", name.replace('/', "--"))).exists()
        );
    }
    assert_eq!(requests.lock().unwrap().iter().filter(|it| it.contains("swamped")).count(), 1);
}

#[test]
fn a_download_honours_retry_after_and_resumes_where_it_was_cut() {
    let mut project = Project::digits();
    let requests = serve(&mut project);
    let served = project.tensors("out/model.safetensors");
    let run = project.train("model.weights=hf:us/busy-and-drops train.max_steps=0");
    assert_has(run.stdout, &["asks for a wait of 1s"]);
    assert_eq!(project.tensors("out/model.safetensors"), served);
    assert!(requests.lock().unwrap().iter().filter(|it| it.contains("range: bytes=")).count() >= 4);
}

#[test]
fn revisions_and_variables_mean_what_they_do_to_the_hubs_own_client() {
    let mut project = Project::digits();
    let requests = serve(&mut project);
    project.environment.extend([
        ("HF_HUB_CACHE", "".into()),
        ("SCRATCH", project.path("scratch")),
        ("HF_HOME", "$SCRATCH/hf".into()),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".into()),
    ]);
    project.train("model.weights=hf:us/digits@refs/pr/1/w.safetensors train.max_steps=0");
    let heard = requests.lock().unwrap().join("\n");
    assert_has(&heard, &["GET /us/digits/resolve/refs%2Fpr%2F1/w.safetensors"]);
    assert!(!heard.contains("secret"));
    assert_eq!(project.read("scratch/hf/hub/models--us--digits/refs/refs/pr/1"), COMMIT);
}
