//! Measurements as a picture, in SVG.

const WIDTH: f64 = 720.0;
const LABELS: f64 = 160.0;
const LONGEST_BAR: f64 = 470.0;
const ROW: f64 = 18.0;

/// Bars that share a scale, on which the first is the full length.
pub struct Group {
    pub name: String,
    pub bars: Vec<(&'static str, f64)>,
}

pub fn bars(title: &str, unit: &str, groups: &[Group]) -> String {
    let text =
        |x: f64, y: f64, style: &str, words: &str| format!("<text x='{x:.0}' y='{y:.0}' {style}>{words}</text>\n");
    let (mut body, mut y) = (text(12.0, 24.0, "font-size='15' font-weight='bold'", title), 44.0);
    for Group { name, bars } in groups {
        body += &text(12.0, y + 12.0, "font-weight='bold'", name);
        for (position, (who, value)) in bars.iter().enumerate() {
            let length = LONGEST_BAR * (value / bars[0].1).min(1.0);
            let colour = if position == 0 { "#9aa5b1" } else { "#0b6bcb" };
            body += &text(LABELS - 8.0, y + 12.0, "text-anchor='end'", who);
            body +=
                &format!("<rect x='{LABELS}' y='{y}' width='{length:.1}' height='{}' fill='{colour}'/>\n", ROW - 4.0);
            body += &text(LABELS + length + 6.0, y + 12.0, "", &format!("{value:.1}{unit}"));
            y += ROW;
        }
        y += ROW * 0.6;
        y = y.round();
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{y}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
