//! Wait against waste, as SVG.

use stoker_planner::simulator::Outcome;

const SIZE: (f64, f64) = (720.0, 440.0);
/// Left, right, top and bottom of the plot.
const PLOT: (f64, f64, f64, f64) = (70.0, 660.0, 50.0, 380.0);
const TUNED: &str = "tuned-";

/// Starts at zero, and ends at a round number.
struct Axis {
    step: f64,
    steps: u32,
}

impl Axis {
    fn over(values: impl Iterator<Item = f64>) -> Self {
        let most = values.fold(0.01, f64::max);
        let power = 10f64.powf((most / 6.0).log10().floor());
        let mut steps = [1.0, 2.0, 5.0, 10.0].into_iter().map(|times| times * power);
        let step = steps.find(|step| most / step <= 6.0).unwrap_or(most);
        Self { step, steps: (most / step).ceil() as u32 }
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * value / (self.step * f64::from(self.steps))
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let values = (0..=self.steps).map(|index| self.step * f64::from(index));
        values.map(move |value| (value, format!("{value:.decimals$}")))
    }
}

/// Policies' names are Stoker's own words, so nothing here needs escaping.
pub(super) fn draw(outcomes: &[Outcome]) -> String {
    let ((width, height), (left, right, top, bottom)) = (SIZE, PLOT);
    let waste = Axis::over(outcomes.iter().map(|it| it.wasted_gpu_hours));
    let wait = Axis::over(outcomes.iter().map(|it| it.mean_wait_s));
    let (x, y) = (|it| waste.place(it, left, right), |it| wait.place(it, bottom, top));
    let text = |x: f64, y: f64, style: &str, words: &str| {
        format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{words}</text>"#)
    };
    let (middle, end) = (r#"text-anchor="middle""#, r#"text-anchor="end""#);
    let jobs = outcomes.first().map_or(0, |it| it.jobs);
    let title = format!("{jobs} jobs, simulated. Lower and further left is better.");
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#333">"##
        ),
        format!(r#"<title>{title}</title><rect width="100%" height="100%" fill="white"/>"#),
        text(left, 28.0, r#"font-size="15""#, &title),
        text((left + right) / 2.0, height - 15.0, middle, "Wasted GPU-hours"),
        text(
            -(top + bottom) / 2.0,
            22.0,
            &format!(r#"{middle} transform="rotate(-90)""#),
            "Mean wait (s)",
        ),
    ];
    let rule = |path: String| format!(r##"<path d="{path}" stroke="#e4e4e4"/>"##);
    for (value, label) in waste.ticks() {
        parts.push(rule(format!("M{:.1} {top}V{bottom}", x(value))));
        parts.push(text(x(value), bottom + 20.0, middle, &label));
    }
    for (value, label) in wait.ticks() {
        parts.push(rule(format!("M{left} {:.1}H{right}", y(value))));
        parts.push(text(left - 8.0, y(value) + 4.0, end, &label));
    }

    let point = |it: &Outcome| (x(it.wasted_gpu_hours), y(it.mean_wait_s));
    let tuned = outcomes.iter().filter(|it| it.policy.starts_with(TUNED)).map(point);
    let line: Vec<_> = tuned.map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    parts
        .push(format!(r##"<polyline points="{}" fill="none" stroke="#4477aa"/>"##, line.join(" ")));
    parts.push(text(
        right,
        28.0,
        &format!(r##"{end} fill="#4477aa""##),
        "tuned autoscaler, by idle time",
    ));
    for outcome in outcomes.iter().rev() {
        let ((x, y), name) = (point(outcome), outcome.policy.as_str());
        // The sweep's labels go below its line, and the others above their points.
        let (colour, radius, label, lift) = match (name, name.strip_prefix(TUNED)) {
            (_, Some(idle)) => ("#4477aa", 3, idle, -17.0),
            ("stoker", _) => ("#d9480f", 6, name, -21.0),
            _ => ("#333", 4, name, 10.0),
        };
        parts.push(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}" fill="{colour}"/>"#));
        parts.push(text(x, y - lift, &format!(r#"{middle} fill="{colour}""#), label));
    }
    parts.join("\n") + "\n</svg>\n"
}
